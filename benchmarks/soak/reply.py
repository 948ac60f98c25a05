"""A chat reply as its client reads it, and whether it is what the engine generated."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from ..wire import Entry, Logprobs, Message
from ..workloads import TOOL, Workload
from .scoring import Weights, logprobs_of


class Wrong(Exception):
    """The server broke a promise."""


class _Tokenkeep(Struct):
    weight_versions: list[Weights] = []


class _Choice(Struct):
    delta: Message | None = None
    message: Message | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] = []
    finish_reason: str | None = None
    tokenkeep: _Tokenkeep | None = None


class _Error(Struct):
    code: str
    message: str


class _Event(Struct):
    choices: list[_Choice] = []
    prompt_token_ids: list[int] = []
    error: _Error | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Reply:
    def __init__(self) -> None:
        self.prompt: list[int] = []
        self.ids: list[int] = []
        self.weights: list[Weights] = []
        self.error: _Error | None = None
        self._entries: list[Entry] = []
        self._parts: list[Message] = []
        self._finish: str | None = None
        self._is_done = False
        self._line = b""

    def feed(self, data: bytes) -> None:
        """More bytes of a stream."""
        *lines, self._line = (self._line + data).split(b"\n")
        for line in filter(None, lines):
            if self._is_done or self.error:
                raise Wrong("the stream went on after its end")
            if line == b"data: [DONE]":
                self._is_done = True
            else:
                self._add(line.removeprefix(b"data: "))

    def read_whole(self, body: bytes) -> None:
        self._add(body)
        self._is_done = True

    def message(self) -> dict[str, Any]:
        """As a harness would send it back."""
        message: dict[str, Any] = {
            "role": "assistant",
            "content": "".join(part.content or "" for part in self._parts),
            "reasoning_content": "".join(part.reasoning_content or "" for part in self._parts),
        }
        if calls := [call for part in self._parts for call in part.tool_calls or ()]:
            function = {
                "name": "".join(call.function.name or "" for call in calls),
                "arguments": "".join(call.function.arguments or "" for call in calls),
            }
            message["tool_calls"] = [{"id": calls[0].id, "type": "function", "function": function}]
        return message

    def check_whole(self, workload: Workload, alternatives: int | None) -> None:
        """With `alternatives` None, the request asked for text alone."""
        if not self._is_done or self._finish != ("tool_calls" if workload.arguments else "stop"):
            raise Wrong(f"it ended without an error, but not as a whole reply does: finish_reason {self._finish}")
        self._check_text(workload)
        if alternatives is None:
            return
        if self.ids != workload.ids:
            raise Wrong("its IDs are not those that were generated")
        if [entry.logprob for entry in self._entries] != logprobs_of(self.prompt, self.ids, self.weights):
            raise Wrong("its logprobs are not those of its prompt, its tokens and its weight versions")
        if any(len(entry.top_logprobs) != alternatives for entry in self._entries):
            raise Wrong("it lacks alternatives")

    def check_partial(self, workload: Workload) -> None:
        if self.ids != workload.ids[: len(self.ids)]:
            raise Wrong("the IDs before the break are not those that were generated")
        if self.error and self._finish:
            raise Wrong("it has both an error and a finish_reason")

    def _add(self, payload: bytes) -> None:
        event = _decode(payload)
        self.error = event.error
        self.prompt += event.prompt_token_ids
        for choice in event.choices:
            self.ids += choice.token_ids
            self._finish = choice.finish_reason or self._finish
            self._parts.append(choice.delta or choice.message or Message())
            if choice.logprobs:
                self._entries += choice.logprobs.content or ()
            if choice.tokenkeep:
                self.weights += choice.tokenkeep.weight_versions

    def _check_text(self, workload: Workload) -> None:
        message = self.message()
        if (message["content"].strip(), message["reasoning_content"].strip()) != (workload.content, workload.reasoning):
            raise Wrong("its content or reasoning is not what was generated")
        functions = [call["function"] for call in message.get("tool_calls", ())]
        try:
            calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        except ValueError:
            raise Wrong("its call's arguments are not JSON") from None
        if calls != ([(TOOL, workload.arguments)] if workload.arguments else []):
            raise Wrong("its call is not what was generated")
