"""Small conversations to try a template on."""

import json
from typing import Any, Protocol

from ..core.conversation import Tool, Tools
from ..core.messages import Assistant, ToolCall, ToolResult, User

TemplateMessage = dict[str, Any]
"""A message as a template reads it."""

SAMPLE_NAME = "sample_tool"
SAMPLE_ID = "sample123"
SAMPLE_ARGUMENTS = {"text": "sample value", "count": 1}
SAMPLE_QUESTION = User(text="A sample question.")


class Attempt(Protocol):
    def __call__(self, messages: list[TemplateMessage], tools: list[Tool], /, **variables: Any) -> str:
        """What the template makes of these, or nothing if it refuses."""


def sample_tool(**properties: Any) -> Tool:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": SAMPLE_NAME, "description": "A sample.", "parameters": parameters}}


def sample_call(arguments: dict[str, Any] = SAMPLE_ARGUMENTS, call_id: str = SAMPLE_ID, **fields: Any) -> Assistant:
    return Assistant(calls=(ToolCall(call_id, SAMPLE_NAME, json.dumps(arguments)),), **fields)


def sample_result(text: str, call_id: str = SAMPLE_ID) -> ToolResult:
    return ToolResult(text=text, call_id=call_id)


SAMPLE_TOOL = sample_tool(
    text={"type": "string", "description": "Text."}, count={"type": "integer", "description": "A count."}
)
SAMPLE_TOOLS = Tools([SAMPLE_TOOL])
