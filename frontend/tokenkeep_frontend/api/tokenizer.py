"""The routes that need only the model's files."""

from typing import Any

from msgspec import Struct

from tokenkeep.events import Notice

from ..core.conversation import Conversation
from ..errors import bad_request
from ..model.model import Model
from ..prompt.build import build_prompt
from .chat_tools import with_functions_only
from .decoding import parse
from .dialect import Dialect
from .fields import ConversationFields, TurnFields
from .origins import own_names
from .unsupported import refuse_unsupported

_MOST_COUNTED = 1 << 20  # people count the tokens of texts that do not fit


class TokenizeRequest(ConversationFields, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


def read_for_tokenizing(body: dict[str, Any]) -> TokenizeRequest:
    # A chat's whole body may be sent here, and these two do not change its prompt.
    refuse_unsupported(body, {*TokenizeRequest.__struct_fields__, "tool_choice", "top_logprobs"})
    request = parse(with_functions_only(body), TokenizeRequest)
    if (request.prompt is None) == (not request.messages):
        raise bad_request("prompt", "give either prompt or messages")
    return request


def tokenize(model: Model, request: TokenizeRequest) -> dict[str, Any]:
    warnings: list[Notice] = []
    if request.prompt is not None:
        add_special_tokens = request.add_special_tokens is not False
        tokens = model.encoder.encode(request.prompt, add_special_tokens=add_special_tokens, most=_most(model))
    elif request.add_special_tokens:
        raise bad_request("add_special_tokens", "with messages, the template decides which special tokens there are")
    else:
        with own_names(request.origins):
            built = build_prompt(model, request.conversation(), _most(model))
            tokens, warnings = built.ids, built.warnings
        warnings += request.toolset.warnings
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context_length, **_ours(warnings)}


def count_tokens(dialect: Dialect, model: Model, request: TurnFields) -> dict[str, Any]:
    with own_names(request.origins):
        conversation = request.ask().source
        assert isinstance(conversation, Conversation)
        return count_of(dialect, model, conversation)


def read_for_counting(dialect: Dialect, body: dict[str, Any]) -> TurnFields:
    request = dialect.read({"max_tokens": 0, **body})  # nothing is generated, so no dialect may require it
    assert isinstance(request, TurnFields)
    return request


def count_of(dialect: Dialect, model: Model, conversation: Conversation) -> dict[str, Any]:
    assert dialect.counting
    tokens, warnings, _ = build_prompt(model, conversation, _most(model))
    return {**dialect.counting.fields, "input_tokens": len(tokens), **_ours(warnings + conversation.warnings)}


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


def _most(model: Model) -> int:
    return max(_MOST_COUNTED, model.context_length or 0)


def _ours(warnings: list[Notice]) -> dict[str, Any]:
    return {"tokenkeep": {"warnings": warnings}} if warnings else {}
