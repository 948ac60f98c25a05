"""The routes that need only the model's files."""

from typing import TYPE_CHECKING, Any

from ..errors import bad_request
from ..prompts.builder import build_prompt, check_ids
from ..prompts.messages import clean_messages, clean_tools
from .decoding import parse
from .requests import DetokenizeRequest, TokenizeRequest

if TYPE_CHECKING:
    from ..model import Model


def tokenize(model: "Model", body: dict[str, Any]) -> dict[str, Any]:
    request = parse(body, TokenizeRequest)
    if (request.prompt is None) == (not request.messages):
        raise bad_request("prompt", "give either prompt or messages")
    if request.prompt is not None:
        tokens = model.encoder.encode(request.prompt, add_special_tokens=request.add_special_tokens is not False)
    elif request.add_special_tokens:
        raise bad_request("add_special_tokens", "with messages, the template decides which special tokens there are")
    else:
        tokens = build_prompt(model, request, clean_messages(request.messages), clean_tools(request.tools))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context_length}


def detokenize(model: "Model", body: dict[str, Any]) -> dict[str, Any]:
    request = parse(body, DetokenizeRequest)
    check_ids(model, "tokens", request.tokens)
    known = [token for token in request.tokens if token in model.vocabulary.pieces]
    text = model.tokenizer.decode(
        known, skip_special_tokens=request.skip_special_tokens, clean_up_tokenization_spaces=False
    )
    return {"prompt": text, "text": text}


def tokenizer_info(model: "Model") -> dict[str, Any]:
    tokenizer = model.tokenizer
    return {
        "eos_token": tokenizer.eos_token,
        "bos_token": tokenizer.bos_token,
        "chat_template": model.template.source or None,
    }
