"""What a reply's chunks add up to, with nothing corrected, and the text of tokens that came as IDs alone."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenkeep import Vocabulary

from ..encoding.tokenizer import load_tokenizer
from ..errors import CommandError, or_fail
from ..model.imports import prepare_imports
from ..settings import ModelSettings
from . import wire


@dataclass
class ScoredToken:
    token_id: int | None
    raw: bytes
    logprob: float | None
    has_bytes: bool
    """If not, `raw` is only the token's name, which may lack its spaces and its parts of characters."""
    alternatives: "list[ScoredToken]"
    came_with: str | None
    """The kind of text in the same chunk."""


@dataclass
class ReceivedChoice:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    custom_calls: set[int] = field(default_factory=set)
    """The indexes of the calls whose `arguments` are free text."""
    prompt_ids: list[int] = field(default_factory=list)
    prompt_text: str | None = None
    ids: list[int] = field(default_factory=list)
    entries: list[ScoredToken] = field(default_factory=list)
    echo: list[ScoredToken] = field(default_factory=list)
    """The prompt's entries, where Completions repeats the prompt."""
    looked_up: list[bytes] = field(default_factory=list)
    """The bytes of `ids`, if the vocabulary is at hand."""
    finish_reason: str | None = None
    matched: str | int | None = None
    ours: wire.TokenkeepObject = field(default_factory=wire.TokenkeepObject)
    text_after_finish: bool = False
    late_logprobs: int = 0
    has_logprobs: bool = False
    """Whether a list of logprobs came, even an empty one."""
    has_message: bool = True
    """False for a row's turn whose message was not kept. A row has at most that of its last turn."""
    answer_only: bool = False
    """The entries are those of the answer's tokens alone, as Responses defines them."""

    @property
    def raw(self) -> bytes:
        return b"".join(entry.raw for entry in self.entries)

    @property
    def pieces(self) -> list[bytes]:
        """Each token's bytes, from wherever they are known."""
        return self.looked_up or [entry.raw for entry in self.entries]

    @property
    def last_id(self) -> int | None:
        """The ID of the last token in `pieces`."""
        if len(self.ids) == len(self.pieces):
            return self.ids[-1] if self.ids else None
        return self.entries[-1].token_id if self.entries else None

    def add(self, choice: wire.ChunkChoice) -> None:
        message = choice.delta or choice.message or wire.ChunkMessage()
        reasoning = message.reasoning_content or message.reasoning
        calls = message.tool_calls or ([wire.ToolCall(0, message.function_call)] if message.function_call else [])
        said = {"reasoning": reasoning, "content": message.content, "tool_call": calls}
        kinds = [kind for kind, value in said.items() if value]
        entries = choice.logprobs.content if choice.logprobs else None
        if self.finish_reason:
            self.text_after_finish |= bool(kinds)
            self.late_logprobs += len(entries or ())
        self.content += message.content or ""
        self.reasoning += reasoning or ""
        for position, call in enumerate(calls):
            self._add_call(position if call.index is None else call.index, call)
        self.prompt_ids = choice.prompt_token_ids or self.prompt_ids
        self.ids += choice.token_ids or choice.response_token_ids or ()
        self.has_logprobs |= entries is not None
        came_with = kinds[0] if len(kinds) == 1 else None
        self.entries += (_scored(entry or wire.Entry(), came_with) for entry in entries or ())
        self.finish_reason = choice.finish_reason or self.finish_reason
        self.matched = next((m for m in (choice.matched_stop, choice.stop_reason) if m is not None), self.matched)
        self.ours = choice.tokenkeep or self.ours

    def _add_call(self, index: int, call: wire.ToolCall) -> None:
        function = call.function or wire.Function()
        if call.custom:
            self.custom_calls.add(index)
            function = wire.Function(call.custom.name, call.custom.input)
        arguments = function.arguments or ""
        whole = self.calls.setdefault(index, {"name": "", "arguments": ""})
        whole["name"] += function.name or ""
        whole["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class Received:
    def __init__(self, documents: list[dict[str, Any]], *, streamed: bool) -> None:
        self.streamed = streamed
        self.fields = Counter(path for document in documents for path in dict.fromkeys(_paths(document, "")))
        self.choices: dict[int, ReceivedChoice] = {}
        self.completion_tokens: int | None = None
        self.prompt_sent: Counter[int | None] = Counter()
        """How many chunks had prompt IDs: for each choice, and under None for all of them."""
        self.errors: list[str] = []
        self.sample_id: str | None = None
        """Set only for a row, whose turns are then the `choices`."""
        self.role: str | None = None
        """The role of an episode's row, followed by any sub-agent's name."""
        self.logprobs_asked = False
        self.parses_reasoning: bool | None = None
        self.parses_calls: bool | None = None
        """These two say whether the server ran such a parser. They are None if that is unknown."""
        self._shared_prompt: list[int] = []

    def add(self, chunk: wire.Chunk) -> None:
        nvext = chunk.nvext or wire.ChunkNvext()
        if chunk.error:
            self.errors.append(str(chunk.error.get("message") if isinstance(chunk.error, dict) else chunk.error))
        if chunk.usage and chunk.usage.completion_tokens is not None:
            self.completion_tokens = chunk.usage.completion_tokens
        if shared := chunk.prompt_token_ids or nvext.prompt_token_ids:
            self._shared_prompt = shared
            self.prompt_sent[None] += 1
        for choice in chunk.choices or ():
            self.choices.setdefault(choice.index, ReceivedChoice()).add(choice)
            self.prompt_sent[choice.index] += bool(choice.prompt_token_ids and not shared)
        if nvext.completion_token_ids and not any(choice.token_ids for choice in chunk.choices or ()):
            self.choices.setdefault(0, ReceivedChoice()).ids += nvext.completion_token_ids
        for received in self.choices.values():
            received.prompt_ids = received.prompt_ids or self._shared_prompt


def _scored(entry: wire.Entry, came_with: str | None) -> ScoredToken:
    name, token = entry.token or "", entry.token_id
    if name.startswith("token_id:") and name[9:].isdecimal():
        name, token = "", int(name[9:])
    raw = name.encode() if entry.raw is None else bytes(entry.raw)
    alternatives = [_scored(other, None) for other in entry.top_logprobs or ()]
    return ScoredToken(token, raw, entry.logprob, entry.raw is not None, alternatives, came_with)


def _paths(value: Any, path: str, depth: int = 5) -> Iterator[str]:
    """The dotted paths of the fields that have a value."""
    if isinstance(value, dict) and depth and path != "choices.logprobs.top_logprobs":  # whose keys are tokens
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}" if path else key, depth - 1)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for inner in value:
            yield from _paths(inner, path, depth)
    elif value not in (None, []):
        yield path


def look_up(received: Received, pieces: Mapping[int, bytes]) -> None:
    def text(ids: list[int]) -> str:
        return b"".join(pieces[token] for token in ids).decode(errors="backslashreplace")

    for choice in received.choices.values():
        choice.prompt_text = text(choice.prompt_ids)
        choice.looked_up = [pieces[token] for token in choice.ids]
        for entry in choice.entries:
            for each in entry, *entry.alternatives:
                if each.token_id is not None and not each.has_bytes:
                    each.raw = pieces[each.token_id]


def look_up_in_model(received: Received, model: str, *, trust_remote_code: bool) -> None:
    prepare_imports(ModelSettings(trust_remote_code=trust_remote_code), None)
    with or_fail(kind=ValueError):
        pieces = Vocabulary.from_tokenizer(load_tokenizer(model, trust_remote_code=trust_remote_code)).pieces
    if not all(_fits(choice, pieces) for choice in received.choices.values()):
        raise CommandError(f"these tokens are not those of {model}: its tokenizer gives them other bytes")
    look_up(received, pieces)


def _fits(choice: ReceivedChoice, pieces: Mapping[int, bytes]) -> bool:
    """Whether the tokenizer agrees with tokenkeep's spans. Another server's bytes may be wrong, so they are ignored."""
    spans = choice.ours.spans
    if not spans or spans[-1].tokens[1] != len(choice.ids):
        return True
    return spans[-1].bytes[1] == sum(len(pieces[token]) for token in choice.ids)
