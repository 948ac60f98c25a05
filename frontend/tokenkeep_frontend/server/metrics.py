"""Prometheus metrics. They are counted for each request, never for each token."""

import os
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from ..generation.turn import Turn, Usage

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""Workers count in files in the folder that this variable names, and any of them can add those up."""

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="tokenkeep", registry=registry)
        gauge = partial(Gauge, namespace="tokenkeep", registry=registry, multiprocess_mode="livesum")
        histogram = partial(Histogram, namespace="tokenkeep", registry=registry, buckets=_SECONDS)
        self.requests = counter("requests", "Requests that ended", ["route", "outcome"])
        self.streams = gauge("streams_open", "Streams open now")
        self.first_token = histogram("time_to_first_token_seconds", "From a stream's request to its first token")
        self.episode_turns = counter("episode_turns", "Turns in episodes, by how they follow on", ["outcome"])
        self.resumes = counter("resumes", "Breaks that a choice was to be resumed after")
        self._prompt = counter("prompt_tokens", "Tokens of prompts")
        self._kept = counter("completion_tokens", "Kept tokens")
        self._discarded = counter("discarded_tokens", "Tokens received beyond a stop string")
        self._warnings = counter("warnings", "Warnings of the parsers", ["code"])

    def count(self, usage: Usage, turns: list[Turn]) -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._kept.inc(usage.completion_tokens)
        for turn in turns:
            finish = turn.output.finish
            self._discarded.inc(finish.stop.discarded_tokens if finish.stop else 0)
            for warning in finish.warnings:
                self._warnings.labels(warning.code).inc()

    def render(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        for path in Path(os.environ[SHARED_FOLDER]).glob("gauge_livesum_*.db"):
            try:
                os.kill(worker := int(path.stem.rpartition("_")[2]), 0)
            except ProcessLookupError:  # a worker that died has no streams open
                multiprocess.mark_process_dead(worker)  # type: ignore[no-untyped-call]
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
