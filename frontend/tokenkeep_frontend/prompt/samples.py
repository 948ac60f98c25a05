"""Small conversations to try a template on."""

from typing import Any, Protocol

from ..core.messages import Message, Tool

SAMPLE_NAME = "sample_tool"
SAMPLE_ID = "sample123"
SAMPLE_ARGUMENTS = {"text": "sample value", "count": 1}
SAMPLE_QUESTION: Message = {"role": "user", "content": "A sample question."}


class Attempt(Protocol):
    def __call__(self, messages: list[Message], tools: list[Tool], /, **variables: Any) -> str:
        """What the template makes of these, or nothing if it refuses."""


def sample_tool(**properties: Any) -> Tool:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": SAMPLE_NAME, "description": "A sample.", "parameters": parameters}}


def sample_call(arguments: Any = SAMPLE_ARGUMENTS, call_id: str = SAMPLE_ID, **fields: Any) -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": SAMPLE_NAME, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def sample_result(content: str, call_id: str = SAMPLE_ID) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


SAMPLE_TOOL = sample_tool(
    text={"type": "string", "description": "Text."}, count={"type": "integer", "description": "A count."}
)
