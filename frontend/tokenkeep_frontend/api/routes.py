"""The routes that generate: how each reads its request and writes its reply."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .chat import ChatReply
from .completions import CompletionsReply
from .decoding import parse
from .plan import Plan
from .reply import Reply
from .requests import ChatRequest, CompletionRequest, GenerationRequest
from .responses import ResponsesReply
from .responses_input import parse_responses

CHAT = "/v1/chat/completions"


class Route(NamedTuple):
    parse: Callable[[dict[str, Any]], GenerationRequest]
    reply: Callable[[Plan], Reply]


ROUTES = {
    CHAT: Route(partial(parse, kind=ChatRequest), ChatReply),
    "/v1/completions": Route(partial(parse, kind=CompletionRequest), CompletionsReply),
    "/v1/responses": Route(parse_responses, ResponsesReply),
}
