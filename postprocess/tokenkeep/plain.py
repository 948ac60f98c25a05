"""A short cut for the usual step of a stream: more of the same text, or of the same string in a call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from json.encoder import encode_basestring

from .events import Alternatives, CallPart, Delta, Step, Text, TokenError
from .ledger import Ledger
from .marks import Rest
from .vocabulary import Vocabulary

_LONGEST_RUN = 512
_MOST_READINGS = 1 << 15  # about 6 MB

_Reading = tuple[str, int, int]
"""The text to deliver, how many bytes it comes from, and how many newlines after those have to wait."""


class _Readings(dict[int, _Reading | None]):
    """What a parser at rest makes of tokens. A single token's reading is kept, by its ID."""

    def __init__(self, vocabulary: Vocabulary, rest: Rest, find_waking: Callable[[bytes], object]) -> None:
        self._vocabulary = vocabulary
        self._rest = rest
        self._find_waking = find_waking

    def __missing__(self, token: int) -> _Reading | None:
        if len(self) == _MOST_READINGS:
            self.clear()
        self[token] = self.read([token], 0)
        return self[token]

    def read(self, ids: Sequence[int], newlines: int) -> _Reading | None:
        """Read tokens that follow so many waiting newlines. Returns None if only the parser can read them."""
        pieces = list(map(self._vocabulary.pieces.__getitem__, ids))
        data = b"\n" * newlines + b"".join(pieces)
        if not all(pieces) or not self._vocabulary.added.isdisjoint(ids) or self._find_waking(data):
            return None
        waiting = min(self._rest.framing, len(data) - len(data.rstrip(b"\n")))
        if waiting > len(pieces[-1]):  # more than the last token would have to wait
            return None
        data = data[: len(data) - waiting]
        if waiting and self._find_waking(data):  # a stop string may go on after newlines that are framing
            return None
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return None
        if self._rest.kind == "string":
            text = encode_basestring(text)[1:-1]
        return text, len(data), waiting


_readings = lru_cache(maxsize=16)(_Readings)


class PlainRun:
    """Tokens whose deltas are known without asking the keeper, which reads them later as one step.

    A keeper's result does not depend on how tokens are grouped into steps, and `confirm` checks that. On a server each
    token finds the CPU's caches cold, so its cost is the amount of code that it runs. A run has far less than a keeper.
    """

    def __init__(self, ledger: Ledger, rest: Rest, find_waking: Callable[[bytes], object], call: int) -> None:
        """It goes on from the ledger's end. If that is in a call, `call` is its index."""
        self.kind = rest.kind
        self.ids: list[int] = []
        self.texts: list[str] = []
        """What each step has added."""
        self.released = 0
        """How many tokens the deltas have had. The last one waits while its newlines may be framing."""
        self._logprobs: list[float] = []
        self._alternatives: list[Alternatives] = []
        self._has_logprobs = "logprobs" in ledger.names
        self._has_alternatives = "alternatives" in ledger.names
        self._readings = _readings(ledger.vocabulary, rest, find_waking)
        self._call = call
        self._start = self._settled = len(ledger.raw)
        self._last_size = self._newlines = 0

    def take(self, step: Step) -> Delta | None:
        """If this returns None, the step is the keeper's to read."""
        ids = step.ids
        if step.finish or step.meta or step.weight_versions or step.columns or self.released >= _LONGEST_RUN:
            return None
        lengths = len(ids) if self._has_logprobs else 0, len(ids) if self._has_alternatives else 0
        if not ids or (len(step.logprobs), len(step.alternatives)) != lengths:
            return None
        if len(ids) == 1 and not self._newlines:
            reading = self._readings[ids[0]]
        else:
            reading = self._readings.read(ids, self._newlines)
        if reading is None:
            return None
        text, self._last_size, self._newlines = reading
        self.ids += ids
        self._logprobs += step.logprobs
        self._alternatives += step.alternatives
        self.texts.append(text)
        self._settled += self._last_size
        start = self.released
        self.released = len(self.ids) - 1 if self._newlines else len(self.ids)
        return self._delta(start)

    def take_token(self, token: int, logprob: float | None) -> bool:
        """A cheaper `take` for one token that neither waits nor ends a wait. Its delta is made only on demand."""
        reading = self._readings[token]
        if reading is None or self._newlines or self.released >= _LONGEST_RUN:
            return False
        text, size, newlines = reading
        if newlines:
            return False
        self._last_size = size
        self.ids.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)
        self.texts.append(text)
        self._settled += size
        self.released += 1
        return True

    def last_delta(self) -> Delta:
        """For the token that `take_token` has just taken."""
        return self._delta(self.released - 1)

    def as_step(self) -> Step:
        return Step(self.ids, self._logprobs, self._alternatives)

    def confirm(self, delta: Delta) -> None:
        """Check the keeper's delta for `as_step` against what was given out."""
        events = self._events("".join(self.texts), self._start)
        if delta.events != events or delta.ids != self.ids[: self.released] or delta.finish:
            raise TokenError("tokens that were delivered as plain text turned out not to be")

    def _delta(self, start: int) -> Delta:
        """The last text, with the tokens that are released from `start` on."""
        events, end = self._events(self.texts[-1], self._settled - self._last_size), self.released
        return Delta(events, self.ids[start:end], self._logprobs[start:end], self._alternatives[start:end])

    def _events(self, text: str, start: int) -> list[Text | CallPart]:
        if not text:
            return []
        if self.kind == "content" or self.kind == "reasoning":
            return [Text(self.kind, text, start, self._settled)]
        return [CallPart(self._call, None, text)]
