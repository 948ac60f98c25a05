"""Reads a reply as a client would, and checks that it is complete."""

import json
from array import array
from typing import Any

import msgspec
from msgspec import Struct

from .wire import Call, Function, Logprobs, Message
from .workloads import Workload, logprob


class Incomplete(Exception):
    pass


class _Choice(Struct):
    delta: Message | None = None
    message: Message | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] = []
    finish_reason: str | None = None


class _Nvext(Struct):
    completion_token_ids: list[int] = []


class _MetaInfo(Struct):
    output_token_logprobs: list[tuple[float, int, None]] = []
    finish_reason: dict[str, Any] | None = None


class _Usage(Struct):
    prompt_tokens: int


class _Event(Struct):
    """Of the chat API, or of the engine's `/generate`, which the floor passes on unread."""

    choices: list[_Choice] = []
    nvext: _Nvext | None = None
    output_ids: list[int] = []
    meta_info: _MetaInfo | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Received:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.prompt_tokens = 0
        self.error: Any = None
        self.finish: str | None = None
        self._alternatives: set[int] = set()
        self._messages: list[Message] = []
        self._line = b""

    def feed(self, data: bytes) -> None:
        """More bytes of a stream."""
        *lines, self._line = (self._line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                self.add(line[6:])

    def add(self, payload: bytes) -> None:
        """One event, or a reply that was not streamed."""
        event = _decode(payload)
        self.error = self.error or event.error
        if event.usage:
            self.prompt_tokens = event.usage.prompt_tokens
        self.ids += event.nvext.completion_token_ids if event.nvext else event.output_ids
        if info := event.meta_info:
            self.logprobs += [score for score, _, _ in info.output_token_logprobs]
            self.finish = info.finish_reason["type"] if info.finish_reason else None
        for choice in event.choices:
            self.ids += choice.token_ids
            self.finish = choice.finish_reason or self.finish
            self._messages.append(choice.delta or choice.message or Message())
            for entry in (choice.logprobs and choice.logprobs.content) or ():
                self.logprobs.append(entry.logprob)
                self._alternatives.add(len(entry.top_logprobs))

    def add_text(self, content: str | None = None, reasoning: str | None = None, arguments: str | None = None) -> None:
        """A piece of a reply in another dialect."""
        self._messages.append(Message(content, reasoning, [Call(Function(arguments=arguments))]))

    def check(self, workload: Workload, request: dict[str, Any], *, peer: bool = False) -> list[str]:
        """Raises `Incomplete` unless all that was asked for came. A peer may omit tokens, which is returned."""
        if self.error or self.finish not in ("stop", "tool_calls"):
            raise Incomplete(f"{workload.kind}: ended with {self.error or self.finish}")
        if self._messages:
            self._check_text(workload, peer)
        has_ids = request.get("return_token_ids") or (request.get("logprobs") and request["stream"])
        ids = workload.ids if has_ids else []
        scores = list(map(logprob, range(len(workload.ids)))) if request.get("logprobs") else []
        scored = array("f", self.logprobs).tolist() if peer else self.logprobs  # a peer prints 32-bit floats
        omitted = _compare("IDs", self.ids, ids) + _compare("logprobs", scored, scores)
        if self._alternatives - {request.get("top_logprobs")}:
            omitted.append(f"sent {sorted(self._alternatives)} alternatives for {request.get('top_logprobs')}")
        if omitted and not peer:
            raise Incomplete(f"{workload.kind}: {', '.join(omitted)}")
        return omitted

    def _check_text(self, workload: Workload, peer: bool) -> None:
        messages = self._messages
        arguments = "".join(call.function.arguments or "" for each in messages for call in each.tool_calls or ())
        # Frontends differ over the white space beside a marker.
        content = "".join(each.content or "" for each in messages).strip()
        reasoning = "".join(each.reasoning_content or "" for each in messages).strip()
        if peer:
            reasoning = reasoning.removeprefix("<think>").lstrip()  # SMG leaves it in
        try:
            read = (content, reasoning, json.loads(arguments or "null"))
        except ValueError:
            raise Incomplete(f"{workload.kind}: the arguments are not JSON") from None
        if read != (workload.content, workload.reasoning, workload.arguments):
            raise Incomplete(f"{workload.kind}: the content, reasoning or arguments differ from what was generated")


def _compare(what: str, received: list[Any], generated: list[Any]) -> list[str]:
    if received == generated:
        return []
    remaining = iter(generated)
    if not all(value in remaining for value in received):
        raise Incomplete(f"the {what} are wrong, repeated or out of order")
    if not received:
        return [f"sent no {what}"]
    if received == generated[:-1]:
        return [f"left EOS out of the {what}"]
    return [f"left some {what} out"]
