"""The routes that need only the model's files."""

from typing import Any

from msgspec import Struct

from tokenkeep.events import Notice

from ..core.cache import NO_CACHE, Cache
from ..core.conversation import Conversation
from ..core.messages import without_nulls
from ..errors import bad_request
from ..generation.ask import RawPrompts
from ..model.model import Model
from .body import convert, decode_request
from .chat.request import read_conversation
from .dialect import Dialect
from .fields import TurnFields
from .history import Body
from .unsupported import refuse_image_options, refuse_unsupported

_MOST_COUNTED = 1 << 20  # The limit is above most contexts, since people count the tokens of texts that do not fit.


class TokenizeFields(TurnFields, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeFields(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


# A chat's whole body may be sent here.
_FIELDS = {*TokenizeFields.__struct_fields__, "messages", "tools"}
_FIELDS -= {"input_ids", "return_prompt_token_ids", "return_meta_info"}


def read_for_tokenizing(data: bytes, cache: Cache = NO_CACHE) -> Conversation | RawPrompts:
    given = decode_request(data, _FIELDS, ("messages", "tools"))
    refuse_unsupported(given, _FIELDS)
    body = Body(without_nulls(given), cache=cache)
    fields = TokenizeFields.of(body)
    if (fields.prompt is None) == (not body.fields.get("messages")):
        raise bad_request("prompt", "give either prompt or messages")
    if fields.prompt is not None:
        return RawPrompts([fields.prompt], fields.add_special_tokens is not False)
    if fields.add_special_tokens:
        raise bad_request("add_special_tokens", "with messages, the template decides which special tokens there are")
    conversation, _ = read_conversation(body, fields)
    if conversation.images:
        refuse_image_options(given)
    return conversation


def tokenize(model: Model, source: Conversation | RawPrompts) -> dict[str, Any]:
    warnings: list[Notice] = []
    if isinstance(source, RawPrompts):
        text, special = str(source.prompts[0]), source.add_special_tokens
        tokens = model.encoder.encode(text, add_special_tokens=special, most=_most(model))
    else:
        built = model.prompts.build(source, _most(model))
        tokens, warnings = built.ids, built.warnings + source.warnings
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context_length, **_ours(warnings)}


def count_tokens(dialect: Dialect, model: Model, conversation: Conversation) -> dict[str, Any]:
    assert dialect.counting
    tokens, warnings, _ = model.prompts.build(conversation, _most(model))
    return {**dialect.counting.fields, "input_tokens": len(tokens), **_ours(warnings + conversation.warnings)}


def detokenize(model: Model, data: bytes) -> dict[str, Any]:
    request = convert(without_nulls(decode_request(data, DetokenizeFields.__struct_fields__)), DetokenizeFields)
    model.prompts.check_ids("tokens", request.tokens)
    known = [token for token in request.tokens if token in model.vocabulary.pieces]
    text = model.tokenizer.decode(
        known, skip_special_tokens=request.skip_special_tokens, clean_up_tokenization_spaces=False
    )
    return {"prompt": text, "text": text}


def tokenizer_info(model: Model) -> dict[str, Any]:
    tokens = {"eos_token": model.tokenizer.eos_token, "bos_token": model.tokenizer.bos_token}
    return tokens | {"chat_template": model.template.source or None}


def _most(model: Model) -> int:
    return max(_MOST_COUNTED, model.context_length or 0)


def _ours(warnings: list[Notice]) -> dict[str, Any]:
    return {"tokenkeep": {"warnings": warnings}} if warnings else {}
