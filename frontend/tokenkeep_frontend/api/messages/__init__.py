"""The dialect of `/v1/messages`, which is Anthropic's."""

from ..conventions import ANTHROPIC
from ..dialect import Counting, Dialect
from .request import FIELDS, parse_messages

MESSAGES = Dialect(
    route="/v1/messages",
    parse=parse_messages,
    fields=FIELDS,
    history="messages",
    conventions=ANTHROPIC,
    counting=Counting("/v1/messages/count_tokens", {}),
)
