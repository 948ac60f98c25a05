"""What the replies with a list of `choices` share: chat and completions."""

from abc import abstractmethod
from typing import Any, Self

from msgspec import Struct
from msgspec.json import encode

from tokenkeep import Delta, Finish

from ..errors import ApiError
from ..turns.turn import Turn
from . import spellings
from .dialect import Progress, Reply
from .entries import entries_for
from .fields import GenerationFields, StreamOptions
from .openai import OPENAI
from .pieces import Encoded, LongArray, encode_document, joined, long_array
from .tokenkeep_object import tokenkeep_field


class View(Struct, frozen=True, kw_only=True):
    """What a reply is to show."""

    token_ids: bool = False
    prompt_ids: bool = False
    names_by_id: bool = False
    usage_at_end: bool = False
    usage_throughout: bool = False
    nvext_fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, request: GenerationFields, *, prompt_ids: bool = False) -> Self:
        options = request.stream_options or StreamOptions()
        return cls(
            token_ids=request.return_token_ids,
            prompt_ids=prompt_ids or request.return_token_ids,
            names_by_id=request.return_tokens_as_token_ids,
            usage_at_end=bool(options.include_usage),
            usage_throughout=bool(options.continuous_usage_stats),
            nvext_fields=request.nvext_fields,
        )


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
        self._has_extras = view.usage_throughout or bool(view.nvext_fields)

    def whole(self, turns: list[Turn]) -> Encoded:
        return encode_document(self._whole(turns))

    def closing(self, turns: list[Turn]) -> Encoded:
        usage = self._event([], usage=self._usage()) if self._view.usage_at_end else b""
        return joined([usage, b"data: [DONE]\n\n"])

    def failure(self, error: ApiError) -> Encoded:
        return b"data: %s\n\n" % OPENAI.error_body(error)

    @abstractmethod
    def _whole_choice(self, turn: Turn) -> dict[str, Any]:
        """The text and logprobs of a choice that is not streamed."""

    def _whole(self, turns: list[Turn]) -> dict[str, Any]:
        def encode_choice(turn: Turn) -> Encoded:
            ids = {"token_ids": long_array(turn.output.ids)} if self._view.token_ids else {}
            finish = self._finish_fields(turn.output.finish)
            return encode_document({"index": turn.choice, **self._whole_choice(turn), **ids, **finish})

        first = turns[0]
        extras = spellings.dynamo_fields(
            self._view.nvext_fields, first.prompt_ids, first.output.ids, first.output.finish
        )
        choices = LongArray(map(encode_choice, turns))
        return {**self._head(self.whole_object), "choices": choices, "usage": self._usage(), **extras}

    def _chunk(self, choice: int, fields: dict[str, Any], delta: Delta) -> Encoded:
        """The event for a delta whose text and logprobs are these fields."""
        ids = {"token_ids": delta.ids} if self._ids_in_chunks and delta.ids else {}
        finish = self._finish_fields(delta.finish) if delta.finish else {"finish_reason": None}
        prompt = self._plan.prompt(choice).ids
        extras = spellings.dynamo_fields(self._view.nvext_fields, prompt, delta.ids or None, delta.finish)
        if self._view.usage_throughout:
            extras["usage"] = self._usage()
        return self._event([{"index": choice, **fields, **ids, **finish}], **extras)

    def _is_silent(self, delta: Delta) -> bool:
        shows_ids = self._ids_in_chunks or self._has_extras
        return not (delta.events or delta.finish or (delta.ids and shows_ids))

    def _event(self, choices: list[Any], **fields: Any) -> Encoded:
        return encode_document({**self._head(self.chunk_object), "choices": choices, **fields}, b"data: ", b"\n\n")

    def _chunk_start(self, choice: int) -> bytes:
        """An event up to its choice's text and logprobs."""
        return b'data: %s,"choices":[{"index":%d,' % (encode(self._head(self.chunk_object))[:-1], choice)

    def _head(self, kind: str) -> dict[str, Any]:
        plan = self._plan
        return {"id": f"{self.id_prefix}-{plan.id}", "object": kind, "created": plan.created, "model": plan.model}

    def _finish_fields(self, finish: Finish) -> dict[str, Any]:
        ours = tokenkeep_field(finish, asked=self._view.token_ids)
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
