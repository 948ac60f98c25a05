"""The routes that need only the model's files."""

from typing import Any

from msgspec import Struct

from tokenkeep.events import Notice

from ..errors import bad_request
from ..model.model import Model
from ..model.prompt import build_prompt
from .decoding import parse
from .fields import ConversationFields
from .unsupported import refuse_unsupported

_MOST_COUNTED = 1 << 20  # people count the tokens of texts that do not fit


class TokenizeRequest(ConversationFields, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


def tokenize(model: Model, body: dict[str, Any]) -> dict[str, Any]:
    # A chat's whole body may be sent here, and these two do not change its prompt.
    refuse_unsupported(body, {*TokenizeRequest.__struct_fields__, "tool_choice", "top_logprobs"})
    request = parse(body, TokenizeRequest)
    if (request.prompt is None) == (not request.messages):
        raise bad_request("prompt", "give either prompt or messages")
    most = max(_MOST_COUNTED, model.context_length or 0)
    warnings: list[Notice] = []
    if request.prompt is not None:
        add_special_tokens = request.add_special_tokens is not False
        tokens = model.encoder.encode(request.prompt, add_special_tokens=add_special_tokens, most=most)
    elif request.add_special_tokens:
        raise bad_request("add_special_tokens", "with messages, the template decides which special tokens there are")
    else:
        tokens, warnings = build_prompt(model, request.conversation(), most)
    ours = {"tokenkeep": {"warnings": warnings}} if warnings else {}
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context_length, **ours}


def detokenize(model: Model, body: dict[str, Any]) -> dict[str, Any]:
    request = parse(body, DetokenizeRequest)
    model.check_ids("tokens", request.tokens)
    known = [token for token in request.tokens if token in model.vocabulary.pieces]
    text = model.tokenizer.decode(
        known, skip_special_tokens=request.skip_special_tokens, clean_up_tokenization_spaces=False
    )
    return {"prompt": text, "text": text}


def tokenizer_info(model: Model) -> dict[str, Any]:
    tokenizer = model.tokenizer
    return {
        "eos_token": tokenizer.eos_token,
        "bos_token": tokenizer.bos_token,
        "chat_template": model.template.source or None,
    }
