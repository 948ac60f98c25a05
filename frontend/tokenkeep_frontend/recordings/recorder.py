"""Writes one request's recording. A failure to write never fails the request."""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import replace

from tokenkeep import Step, Vocabulary, recording
from tokenkeep.declarations import markers_of
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS
from tokenkeep.formats import Format
from tokenkeep.recording import EndLine, Line, PromptsLine, RequestLine, StepLine

from ..api.conventions import error_fields
from ..engines.columns.routed_experts import to_record
from ..errors import ApiError
from ..generation.plan import Plan

log = logging.getLogger("tokenkeep")

CREDENTIALS = ("api_key", "headers", "extra_headers", "authorization")
"""Keys that are left out of a recording, since some proxies put credentials in a request's body."""


def end_line(error: ApiError | None) -> EndLine:
    return EndLine("error", error.status, error_fields(error)) if error else EndLine("ok")


class Recorder:
    def __init__(self, folder: Path, route: str, request_id: str, created: int) -> None:
        self.body: dict[str, Any] | None = None
        """The request's body. One that is not a JSON object is left out, since we could not remove its credentials."""
        self._path = folder / f"{created}-{request_id}.jsonl"
        self._request = RequestLine(recording.VERSION, route, request_id, created, "", None)
        self._file: BinaryIO | None = None
        self._failed = False
        self._vocabulary = Vocabulary({})
        self._counts: Counter[int] = Counter()
        self._known: set[int] = set()

    def begin(self, plan: Plan) -> None:
        self._request = replace(self._request, model=plan.model)
        prompts = [prompt.ids for prompt in plan.prompts]
        self._vocabulary = vocabulary = plan.vocabulary
        markers = _marker_tokens(vocabulary, plan.options.reasoning_parser, plan.options.tool_call_parser)
        pieces = self._new_pieces(markers.union(*prompts, plan.ask.resume_ids))
        added, special = sorted(vocabulary.added & self._known), sorted(vocabulary.special & self._known)
        options = recording.StoredOptions.of(plan.options)
        warnings = [recording.StoredNotice(each.code, each.message) for each in plan.warnings]
        eos, shape = sorted(vocabulary.eos), None if plan.ask.fetch.experts_start is None else plan.experts_shape
        line = PromptsLine(prompts, plan.ask.n, options, added, special, eos, pieces, warnings, shape)
        self._write(replace(line, cut_to_context=plan.is_cut_to_context))

    def step(self, choice: int, step: Step) -> None:
        stored = recording.StoredStep.of(to_record(step))
        pieces = self._new_pieces(recording.tokens_in(stored))
        # Not `& pieces.keys()`, which would walk all the added tokens: some models have thousands.
        added, special = self._vocabulary.added.intersection(pieces), self._vocabulary.special.intersection(pieces)
        self._write(StepLine(choice, self._counts[choice], stored, pieces, sorted(added), sorted(special)))
        self._counts[choice] += len(step.ids)

    def end(self, error: ApiError | None, *, abandoned: bool = False) -> None:
        self._write(EndLine("abandoned") if abandoned else end_line(error))

    def _new_pieces(self, tokens: Iterable[int]) -> dict[int, bytes]:
        new = sorted(set(tokens) - self._known)
        self._known.update(new)
        return {token: self._vocabulary.pieces[token] for token in new}

    def _write(self, line: Line) -> None:
        if self._failed:
            return
        try:
            if not self._file:
                self._file = self._path.open("xb")
                body = self.body
                if body:
                    body = {key: value for key, value in body.items() if key not in CREDENTIALS}
                self._file.write(msgspec.json.encode(replace(self._request, body=body)) + b"\n")
            self._file.write(msgspec.json.encode(line) + b"\n")
            if isinstance(line, EndLine):
                self._file.close()
        except OSError as error:
            self._failed = True
            log.error("Request %s is not recorded: %s", self._request.id, error)
            with suppress(OSError):
                self._path.unlink()
            with suppress(OSError):
                if self._file:
                    self._file.close()


@lru_cache(maxsize=4)
def _marker_tokens(
    vocabulary: Vocabulary, reasoning_parser: str | None, tool_call_parser: str | None
) -> frozenset[int]:
    """The marker tokens of all known formats. A replay with other parsers needs them, even those never sampled."""
    markers = markers_of(*REASONING_FORMATS.values(), *TOOL_FORMATS.values())
    # A declared or learnt format is in neither table.
    markers += Format.named(reasoning_parser, tool_call_parser).markers
    return frozenset(token for marker in markers if (token := vocabulary.marker_id(marker)) is not None)
