"""Prometheus metrics. They are counted for each request, never for each token."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..generation.turn import Turn, Usage

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""Workers count in files in the folder that this variable names, and any of them can add those up."""

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_RECENT_VERSIONS = 8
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
        self._sampled = counter("sampled_tokens", "Kept tokens, by the weights that sampled them", ["weight_version"])
        self._sampled_at = gauge("sampled_at", "For ordering the versions", ["weight_version"], multiprocess_mode="max")
        self._discarded = counter("discarded_tokens", "Tokens received beyond a stop string")
        self._warnings = counter("warnings", "Warnings of the parsers", ["code"])

    def count(self, usage: Usage, turns: list[Turn]) -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._kept.inc(usage.completion_tokens)
        for turn in turns:
            finish = turn.output.finish
            self._discarded.inc(finish.stop.discarded_tokens if finish.stop else 0)
            for each in finish.weight_versions:
                self._sampled.labels(each.version).inc(each.tokens[1] - each.tokens[0])
                self._sampled_at.labels(each.version).set_to_current_time()
            for warning in finish.warnings:
                self._warnings.labels(warning.code).inc()

    def render(self, open_episodes: int | None) -> bytes:
        families = {family.name: family for family in self._of_all_workers().collect()}
        # Training makes a new weight version at each step, so only the latest are shown, or the series would pile up.
        if times := families.pop("tokenkeep_sampled_at", None):
            latest = sorted(times.samples, key=lambda sample: sample.value)[-_RECENT_VERSIONS:]
            recent, sampled = [sample.labels for sample in latest], families["tokenkeep_sampled_tokens"]
            sampled.samples = [sample for sample in sampled.samples if sample.labels in recent]
        if open_episodes is not None:
            name = "tokenkeep_episodes_open"
            families[name] = GaugeMetricFamily(name, "Episodes that are open in the store", open_episodes)
        return generate_latest(_Collected(families.values()))

    def _of_all_workers(self) -> CollectorRegistry:
        if SHARED_FOLDER not in os.environ:
            return self._registry
        for path in Path(os.environ[SHARED_FOLDER]).glob("gauge_livesum_*.db"):
            try:
                os.kill(worker := int(path.stem.rpartition("_")[2]), 0)
            except ProcessLookupError:  # a worker that died has no streams open
                multiprocess.mark_process_dead(worker)  # type: ignore[no-untyped-call]
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return registry


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
