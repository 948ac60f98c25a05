"""What the routes' replies share."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from tokenkeep import Completion, Delta, Finish
from tokenkeep.completion import Tally
from tokenkeep.formats import TOOL_FORMATS, Calls

from ..errors import ApiError
from . import spellings
from .entries import entries_for
from .plan import Plan
from .requests import Conversation


class Reply(ABC):
    """A view of the choices' deltas: either `opening`, `chunks` and `closing`, or `add` and `whole`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.reports: list[dict[str, Any]] = [{} for _ in plan.choices]
        """What the engine said of each choice beside its tokens."""
        self.finishes: dict[int, Finish] = {}
        self.tokens = 0
        self.entries = entries_for(plan.vocabulary, by_id=plan.request.return_tokens_as_token_ids)
        self._tallies = [Tally() for _ in plan.choices]

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def chunks(self, choice: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def failure(self, error: ApiError) -> bytes:
        """The event that ends a stream which has begun."""
        return b"data: %s\n\n" % encode({"error": error.fields()})

    def add(self, choice: int, delta: Delta) -> None:
        self._tallies[choice].add(delta)

    def completion(self, choice: int) -> Completion:
        return self._tallies[choice].total()

    def usage(self) -> dict[str, Any]:
        reports = self.reports[:: self.plan.request.n]
        prompts = zip(self.plan.prompts, reports, strict=True)
        prompt_tokens = sum(len(prompt) or report.get("prompt_tokens") or 0 for prompt, report in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.tokens,
            "total_tokens": prompt_tokens + self.tokens,
            "prompt_tokens_details": {"cached_tokens": sum(report.get("cached_tokens", 0) for report in reports)},
            "completion_tokens_details": {"reasoning_tokens": sum(f.reasoning_tokens for f in self.finishes.values())},
        }

    def tokenkeep_field(self, finish: Finish) -> dict[str, Any]:
        if self.plan.request.return_token_ids:
            return {"tokenkeep": tokenkeep_object(finish)}
        return {"tokenkeep": {"warnings": finish.warnings}} if finish.warnings else {}

    def call_id(self, choice: int, index: int, name: str) -> str:
        """Derived from the reply's ID, so that a replay gives the same."""
        plan = self.plan
        calls = TOOL_FORMATS.get(plan.options.tool_call_parser or "")
        if isinstance(calls, Calls) and calls.numbered:
            messages = plan.request.messages if isinstance(plan.request, Conversation) else []
            earlier = sum(len(made) for message in messages if isinstance(made := message.get("tool_calls"), list))
            return f"{calls.numbered}{name}:{earlier + index}"
        digest = hashlib.sha256(f"{plan.id} {choice} {index}".encode()).hexdigest()
        return digest[:9] if isinstance(calls, Calls) and calls.short_ids else f"call_{digest[:24]}"


class ChoicesReply(Reply):
    """A reply with a list of `choices`: chat and completions."""

    id_prefix: str
    object: str
    chunk_object: str

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        request, options = plan.request, plan.request.stream_options
        self._scored = request.alternatives is not None
        # Some versions of LiteLLM keep a chunk without text only if it has IDs.
        self._ids_in_chunks = request.return_token_ids or self._scored
        self._usage_at_end = bool(options and options.include_usage)
        self._usage_throughout = bool(options and options.continuous_usage_stats)
        self._has_extras = self._usage_throughout or request.nvext is not None
        head = b'data: %s,"choices":[{"index":' % encode(self.head(self.chunk_object))[:-1]
        self._heads = [b"%s%d," % (head, index) for index in plan.choices]

    def head(self, kind: str) -> dict[str, Any]:
        plan = self.plan
        return {"id": f"{self.id_prefix}-{plan.id}", "object": kind, "created": plan.created, "model": plan.model}

    def event(self, choices: list[Any], **fields: Any) -> bytes:
        return b"data: %s\n\n" % encode({**self.head(self.chunk_object), "choices": choices, **fields})

    def chunk(self, index: int, members: bytes, delta: Delta) -> bytes:
        """The event for a choice whose text and logprobs are these members of a JSON object."""
        if self._ids_in_chunks and delta.ids:
            members += b',"token_ids":' + encode(delta.ids)
        if not delta.finish and not self._has_extras:
            return self._heads[index] + members + b',"finish_reason":null}]}\n\n'
        ending = encode(self.finish_fields(delta.finish) if delta.finish else {"finish_reason": None})
        extras = spellings.dynamo_fields(self.plan.request, self.plan.prompt(index), delta.ids, delta.finish)
        extras |= {"usage": self.usage()} if self._usage_throughout else {}
        return self.event([Raw(b'{"index":%d,%s,%s' % (index, members, ending[1:]))], **extras)

    def is_silent(self, delta: Delta) -> bool:
        return not (delta.events or delta.finish or (delta.ids and (self._ids_in_chunks or self._has_extras)))

    def closing(self) -> bytes:
        return (self.event([], usage=self.usage()) if self._usage_at_end else b"") + b"data: [DONE]\n\n"

    def finish_fields(self, finish: Finish) -> dict[str, Any]:
        return {"finish_reason": finish.reason, **spellings.stop_fields(finish), **self.tokenkeep_field(finish)}

    def whole(self) -> dict[str, Any]:
        plan, choices = self.plan, []
        for index in plan.choices:
            read = self.completion(index)
            ids = {"token_ids": read.ids} if plan.request.return_token_ids else {}
            choices.append({"index": index, **self.whole_choice(index, read), **ids, **self.finish_fields(read.finish)})
        extras = spellings.dynamo_fields(plan.request, plan.prompts[0], read.ids, read.finish)
        return {**self.head(self.object), "choices": choices, "usage": self.usage(), **extras}

    @abstractmethod
    def whole_choice(self, index: int, read: Completion) -> dict[str, Any]:
        """The text and logprobs of a choice that is not streamed."""


def tokenkeep_object(finish: Finish) -> dict[str, Any]:
    spans = {} if finish.spans is None else {"spans": finish.spans}
    return {**spans, "stop": finish.stop, "weight_versions": finish.weight_versions, "warnings": finish.warnings}
