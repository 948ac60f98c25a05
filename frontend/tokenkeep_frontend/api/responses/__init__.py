"""The dialect of `/v1/responses`."""

from ..dialect import Counting, Dialect
from ..openai import OPENAI
from .request import FIELDS, FIELDS_WITH_STATE, parse_responses

RESPONSES = Dialect(
    route="/v1/responses",
    parse=parse_responses,
    fields=FIELDS,
    fields_with_state=FIELDS_WITH_STATE,
    conventions=OPENAI,
    counting=Counting("/v1/responses/input_tokens", {"object": "response.input_tokens"}),
)
