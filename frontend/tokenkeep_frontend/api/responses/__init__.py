"""The dialect of `/v1/responses`."""

from ..conventions import OPENAI
from ..dialect import Counting, Dialect
from .request import FIELDS, parse_responses

RESPONSES = Dialect(
    route="/v1/responses",
    parse=parse_responses,
    fields=FIELDS,
    history="input",
    conventions=OPENAI,
    counting=Counting("/v1/responses/input_tokens", {"object": "response.input_tokens"}),
)
