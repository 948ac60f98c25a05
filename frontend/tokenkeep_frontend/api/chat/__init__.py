"""The dialect of `/v1/chat/completions`."""

from ..conventions import OPENAI
from ..dialect import Dialect
from .request import FIELDS, parse_chat

CHAT = Dialect(route="/v1/chat/completions", parse=parse_chat, fields=FIELDS, history="messages", conventions=OPENAI)
