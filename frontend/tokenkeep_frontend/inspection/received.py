"""What a reply's chunks add up to, with nothing corrected."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import CommandError
from ..files import Saved
from . import wire


@dataclass
class Scored:
    token_id: int | None
    raw: bytes
    logprob: float | None
    came_with: str | None
    """The kind of text in the same chunk."""


@dataclass
class ReceivedChoice:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    ids: list[int] = field(default_factory=list)
    entries: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None
    matched: str | int | None = None
    ours: wire.Ours = field(default_factory=wire.Ours)
    text_after_finish: bool = False
    late_logprobs: int = 0

    @property
    def raw(self) -> bytes:
        return b"".join(entry.raw for entry in self.entries)

    def add(self, choice: wire.Choice) -> None:
        message = choice.delta or choice.message or wire.Message()
        reasoning = message.reasoning_content or message.reasoning
        said = {"reasoning": reasoning, "content": message.content, "tool_call": message.tool_calls}
        kinds = [kind for kind, value in said.items() if value]
        entries = (choice.logprobs.content if choice.logprobs else None) or []
        if self.finish_reason:
            self.text_after_finish |= bool(kinds)
            self.late_logprobs += len(entries)
        self.content += message.content or ""
        self.reasoning += reasoning or ""
        for position, call in enumerate(message.tool_calls or ()):
            whole = self.calls.setdefault(position if call.index is None else call.index, {"name": "", "arguments": ""})
            function = call.function or wire.Function()
            whole["name"] += function.name or ""
            whole["arguments"] += str(function.arguments or "")
        self.ids += choice.token_ids or choice.response_token_ids or ()
        self.entries += (_scored(entry, kinds[0] if len(kinds) == 1 else None) for entry in entries)
        self.finish_reason = choice.finish_reason or self.finish_reason
        self.matched = next((m for m in (choice.matched_stop, choice.stop_reason) if m is not None), self.matched)
        self.ours = choice.tokenkeep or self.ours


class Received:
    def __init__(self, saved: Saved, source: object) -> None:
        self.streamed = saved.streamed
        self.fields = Counter(path for document in saved.documents for path in dict.fromkeys(_paths(document, "")))
        self.choices: dict[int, ReceivedChoice] = {}
        self.completion_tokens: int | None = None
        self.prompt_sent: Counter[int | None] = Counter()
        """How many chunks had prompt IDs: for each choice, and under None for all of them."""
        self.errors: list[str] = []
        for number, document in enumerate(saved.documents, 1):
            try:
                self._add(msgspec.convert(document, wire.Chunk))
            except (msgspec.ValidationError, ValueError) as error:
                raise CommandError(f"{source}, event {number}: this is not a chat reply: {error}") from None
        if not self.errors and not any(path.startswith(("choices.delta", "choices.message")) for path in self.fields):
            advice = (
                "; for a capture of /generate, use `tokenkeep replay --model`" if "output_ids" in self.fields else ""
            )
            raise CommandError(f"{source} is not a chat reply: no choice has a message or a delta{advice}")

    def _add(self, chunk: wire.Chunk) -> None:
        nvext = chunk.nvext or wire.Nvext()
        if chunk.error:
            self.errors.append(str(chunk.error.get("message") if isinstance(chunk.error, dict) else chunk.error))
        if chunk.usage and chunk.usage.completion_tokens is not None:
            self.completion_tokens = chunk.usage.completion_tokens
        if shared := chunk.prompt_token_ids or nvext.prompt_token_ids:
            self.prompt_sent[None] += 1
        for choice in chunk.choices or ():
            self.choices.setdefault(choice.index, ReceivedChoice()).add(choice)
            self.prompt_sent[choice.index] += bool(choice.prompt_token_ids and not shared)
        if nvext.completion_token_ids and not any(choice.token_ids for choice in chunk.choices or ()):
            self.choices.setdefault(0, ReceivedChoice()).ids += nvext.completion_token_ids


def _scored(entry: wire.Entry, came_with: str | None) -> Scored:
    name, token = entry.token or "", entry.token_id
    if name.startswith("token_id:") and name[9:].isdecimal():
        name, token = "", int(name[9:])
    return Scored(token, name.encode() if entry.raw is None else bytes(entry.raw), entry.logprob, came_with)


def _paths(value: Any, path: str, depth: int = 5) -> Iterator[str]:
    """The dotted paths of the fields that have a value."""
    if isinstance(value, dict) and depth:
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}" if path else key, depth - 1)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for inner in value:
            yield from _paths(inner, path, depth)
    elif value not in (None, []):
        yield path
