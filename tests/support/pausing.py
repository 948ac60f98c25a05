"""Replies that are under way for as long as a test wants."""

import threading

from support.engine import Script
from support.processes import eventually


class Held:
    """Engines sample `ids` for one prompt. Each job waits after its first token, until it is aborted or released."""

    def __init__(self, ids, *engines):
        self.ids, self.engines, self._gate, self._prompt = ids, engines, threading.Event(), None
        for engine in engines:
            engine.play(lambda request, engine=engine: self._rest(request, engine.version or "default"))

    def _rest(self, request, version):
        self._prompt = self._prompt or request["input_ids"]
        start = len(request["input_ids"]) - len(self._prompt)
        assert request["input_ids"] == self._prompt + self.ids[:start], "this is not the output so far"
        if request["stream"] or self._gate.is_set():
            return Script(self.ids[start:], gate=self._gate, version=version, first_position=start)
        return Script(self.ids[start : start + 1], "abort", gate=self._gate, version=version, first_position=start)

    @property
    def generation(self):
        return self._prompt, self.ids

    @property
    def running(self):
        return sum(engine.running for engine in self.engines)

    @property
    def sampling(self):
        """Before their release, jobs sample until they are aborted."""
        return sum(request["rid"] not in engine.aborted for engine in self.engines for request in engine.requests)

    def wait_for(self, jobs):
        eventually(lambda: self.running == jobs)

    def release(self):
        self._gate.set()


def versions_of(turn):
    """Each with its count of tokens."""
    return [(each["version"], each["tokens"][1] - each["tokens"][0]) for each in turn["weight_versions"]]


def code_of(response):
    return response.status_code, response.json()["error"]["code"]
