"""A conversation as each API's request, and that API's streamed reply as chat's, so that one check serves all."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..replies import Incomplete, Received
from ..workloads import TOOL, Workload
from .conversations import Conversation

Body = dict[str, Any]
_MAX_TOKENS = 4096


@dataclass(frozen=True)
class Dialect:
    route: str
    write: Callable[[Conversation], Body]
    read: Callable[[bytes], Received]

    def check(self, reply: bytes, workload: Workload, *, peer: bool) -> int:
        """Raises `Incomplete` unless this is all of the workload. Returns the length of its prompt."""
        received = self.read(reply)
        received.check(workload, {}, peer=peer)
        if not received.prompt_tokens:
            raise Incomplete("the reply does not count its prompt's tokens")
        return received.prompt_tokens


def _write_unstreamed(conversation: Conversation) -> Body:
    messages: list[Body] = [{"role": "user", "content": conversation.question}]
    for each in conversation.rounds:
        function = {"name": TOOL, "arguments": json.dumps(each.call.arguments, ensure_ascii=False)}
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": each.id, "type": "function", "function": function}],
        }
        if each.call.reasoning:
            turn["reasoning_content"] = each.call.reasoning
        result: Body = {"role": "tool", "tool_call_id": each.id, "content": each.result}
        if each.image:
            result["content"] = [
                {"type": "text", "text": each.result},
                {"type": "image_url", "image_url": {"url": each.image}},
            ]
        messages += [turn, result]
    body = {"model": "scripted", "messages": messages, "max_tokens": _MAX_TOKENS}
    if conversation.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in conversation.tools]
    return body


def _write_chat(conversation: Conversation) -> Body:
    return _write_unstreamed(conversation) | {"stream": True, "stream_options": {"include_usage": True}}


def _write_responses(conversation: Conversation) -> Body:
    items: list[Body] = [{"type": "message", "role": "user", "content": conversation.question}]
    for each in conversation.rounds:
        thought = {"type": "reasoning_text", "text": each.call.reasoning}
        arguments = json.dumps(each.call.arguments, ensure_ascii=False)
        items += [
            {"type": "reasoning", "id": f"rs_{each.id}", "summary": [], "content": [thought]},
            {"type": "function_call", "call_id": each.id, "name": TOOL, "arguments": arguments},
            {"type": "function_call_output", "call_id": each.id, "output": each.result},
        ]
    return {
        "model": "scripted",
        "input": items,
        "tools": [{"type": "function", **tool} for tool in conversation.tools],
        "max_output_tokens": _MAX_TOKENS,
        "reasoning": {"summary": "auto"},  # or Dynamo leaves it out
        "store": False,
        "stream": True,
    }


def _write_messages(conversation: Conversation) -> Body:
    messages: list[Body] = [{"role": "user", "content": conversation.question}]
    for each in conversation.rounds:
        thought = {"type": "thinking", "thinking": each.call.reasoning, "signature": ""}
        call = {"type": "tool_use", "id": each.id, "name": TOOL, "input": each.call.arguments}
        result = {"type": "tool_result", "tool_use_id": each.id, "content": each.result}
        messages += [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
    return {
        "model": "scripted",
        "messages": messages,
        "tools": [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in conversation.tools
        ],
        "max_tokens": _MAX_TOKENS,
        "thinking": {"type": "enabled", "budget_tokens": _MAX_TOKENS // 2},
        "stream": True,
    }


def _read_unstreamed(reply: bytes) -> Received:
    received = Received()
    received.add(reply)
    return received


def _read_chat(reply: bytes) -> Received:
    received = Received()
    received.feed(reply)
    return received


def _read_responses(reply: bytes) -> Received:
    received = Received()
    for event in _events(reply):
        if event.get("type") != "response.completed":
            continue
        received.finish = "stop"
        received.prompt_tokens = event["response"]["usage"]["input_tokens"]
        for item in event["response"]["output"]:
            text = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
            if item["type"] == "reasoning":
                received.add_text(reasoning=text)
            else:
                received.add_text(content=text, arguments=item.get("arguments"))
    return received


def _read_messages(reply: bytes) -> Received:
    received = Received()
    for event in _events(reply):
        delta = event.get("delta", {})
        received.add_text(delta.get("text"), delta.get("thinking"), delta.get("partial_json"))
        if delta.get("stop_reason") in ("tool_use", "end_turn"):
            received.finish = "stop"
        usage = event.get("message", event).get("usage", {})
        received.prompt_tokens = usage.get("input_tokens") or received.prompt_tokens
    return received


def _events(reply: bytes) -> Iterator[Body]:
    return (json.loads(line[6:]) for line in reply.split(b"\n") if line.startswith(b"data: {"))


UNSTREAMED = Dialect("/v1/chat/completions", _write_unstreamed, _read_unstreamed)
DIALECTS = {
    "chat": Dialect("/v1/chat/completions", _write_chat, _read_chat),
    "responses": Dialect("/v1/responses", _write_responses, _read_responses),
    "messages": Dialect("/v1/messages", _write_messages, _read_messages),
}
