"""The dialect of `/v1/messages`, which is Anthropic's."""

from ..dialect import Counting, Dialect
from .conventions import ANTHROPIC
from .history import flatten_inputs
from .request import FIELDS, parse_messages

MESSAGES = Dialect(
    route="/v1/messages",
    parse=parse_messages,
    fields=FIELDS,
    conventions=ANTHROPIC,
    flatten=flatten_inputs,
    counting=Counting("/v1/messages/count_tokens", {}),
)
