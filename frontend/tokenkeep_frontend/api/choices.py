"""What the replies with a list of `choices` share: chat and completions."""

from abc import abstractmethod
from typing import Any

from msgspec.json import encode

from tokenkeep import Completion, Delta, Finish

from ..errors import ApiError
from ..generation.turn import Turn
from ..pacing.pieces import Encoded, array_of, encode_document, joined, long_array
from . import spellings
from .conventions import OPENAI
from .dialect import Progress, Reply
from .entries import entries_for
from .extras import experts_field, prompt_meta, sglext_field, token_meta, tokenkeep_field
from .fields import View


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, progress: Progress, view: View) -> None:
        self._progress = progress
        self._plan = progress.plan
        self._view = view
        self._fetch = self._plan.ask.fetch
        self._entries = entries_for(self._plan.vocabulary, by_id=view.names_by_id)
        # Some versions of LiteLLM keep a chunk without text only if it has IDs.
        self._ids_in_chunks = view.token_ids or self._fetch.logprobs
        self._has_meta = bool(self._fetch.columns) or self._fetch.prompt_scores
        self._has_extras = view.usage_throughout or bool(view.nvext_fields) or self._has_meta
        self._totals: dict[int, int] = {}
        """The running total of output tokens for each choice, which `meta_info` reports."""

    def whole(self, turns: list[Turn]) -> Encoded:
        return encode_document(self._whole(turns))

    def closing(self, turns: list[Turn]) -> Encoded:
        usage = self._event([], usage=self._usage()) if self._view.usage_at_end else b""
        experts = sglext_field(turns)
        return joined([self._event([], **experts) if experts else b"", usage, b"data: [DONE]\n\n"])

    def failure(self, error: ApiError) -> Encoded:
        return b"data: %s\n\n" % OPENAI.error_body(error)

    @abstractmethod
    def _whole_choice(self, turn: Turn) -> dict[str, Any]:
        """The text and logprobs of a choice that is not streamed."""

    def _whole(self, turns: list[Turn]) -> dict[str, Any]:
        def encode_choice(turn: Turn) -> Encoded:
            ids = {"token_ids": long_array(turn.output.ids)} if self._view.token_ids else {}
            finish = self._finish_fields(turn.choice, turn.output.finish)
            fields = {"index": turn.choice, **self._whole_choice(turn), **ids, **finish}
            if meta := self._meta_info(turn.choice, turn.output):
                fields["meta_info"] = fields.get("meta_info", {}) | meta
            return encode_document(fields)

        first = turns[0]
        extras = spellings.dynamo_fields(self._view.nvext_fields, first.prompt, first.output.ids, first.output.finish)
        if not self._fetch.meta_info:
            extras |= sglext_field(turns)
        choices = array_of(map(encode_choice, turns))
        return {**self._head(self.whole_object), "choices": choices, "usage": self._usage(), **extras}

    def _chunk(self, choice: int, fields: dict[str, Any], delta: Delta) -> Encoded:
        """The event for a delta whose text and logprobs are these fields."""
        ids = {"token_ids": delta.ids} if self._ids_in_chunks and delta.ids else {}
        finish = self._finish_fields(choice, delta.finish) if delta.finish else {"finish_reason": None}
        if (self._has_meta or delta.finish) and (meta := self._meta_info(choice, delta)):
            fields = fields | {"meta_info": meta}
        prompt = self._plan.prompt(choice)
        extras = spellings.dynamo_fields(self._view.nvext_fields, prompt, delta.ids or None, delta.finish)
        if self._view.usage_throughout:
            extras["usage"] = self._usage()
        return self._event([{"index": choice, **fields, **ids, **finish}], **extras)

    def _meta_info(self, choice: int, tokens: Delta | Completion) -> dict[str, Any]:
        """SGLang's `meta_info` keys that the client asked for. A choice's first tokens also bring the prompt's keys."""
        report, fetch = self._progress.report(choice), self._fetch
        meta = {}
        if choice not in self._totals:
            meta = prompt_meta(self._plan, choice, report, with_logprobs=self._view.input_logprobs or fetch.meta_info)
        self._totals[choice] = self._totals.get(choice, len(self._plan.ask.resume_ids)) + len(tokens.ids)
        meta |= token_meta(fetch, tokens, self._totals[choice])
        # The top level has room for only one choice's experts.
        if tokens.finish and (fetch.meta_info or len(self._plan.choices) > 1):
            meta |= experts_field(report)
        return meta

    def _is_silent(self, delta: Delta) -> bool:
        shows_ids = self._ids_in_chunks or self._has_extras
        return not (delta.events or delta.finish or (delta.ids and shows_ids))

    def _event(self, choices: list[Any], **fields: Any) -> Encoded:
        return encode_document({**self._head(self.chunk_object), "choices": choices, **fields}, b"data: ", b"\n\n")

    def _chunk_start(self, choice: int) -> bytes:
        """The bytes that begin each of a choice's chunks, up to where its text and logprobs go."""
        return b'data: %s,"choices":[{"index":%d,' % (encode(self._head(self.chunk_object))[:-1], choice)

    def _head(self, kind: str) -> dict[str, Any]:
        plan = self._plan
        return {"id": f"{self.id_prefix}-{plan.id}", "object": kind, "created": plan.created, "model": plan.model}

    def _finish_fields(self, choice: int, finish: Finish) -> dict[str, Any]:
        ours = tokenkeep_field(finish, self._progress.report(choice), asked=self._view.token_ids)
        return {"finish_reason": finish.reason, **spellings.stop_fields(finish), **ours}

    def _usage(self) -> dict[str, Any]:
        usage = self._progress.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
