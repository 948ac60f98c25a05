"""The dialect of `/v1/responses`."""

from ..dialect import Dialect
from ..openai import OPENAI
from .request import FIELDS, parse_responses

RESPONSES = Dialect(route="/v1/responses", parse=parse_responses, fields=FIELDS, conventions=OPENAI)
