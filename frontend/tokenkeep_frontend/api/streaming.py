"""A streamed reply: each delta is encoded and written as it comes."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from tokenkeep import Delta, Options, Vocabulary
from tokenkeep.plain import PlainRun

from ..generation.generation import Generation
from ..generation.plan import Plan
from ..generation.turn import Turn
from ..pacing.pieces import Encoded, joined
from .dialect import Reply, Request

_NO_TOKENS = Vocabulary({})


class Output(Protocol):
    def write(self, data: Encoded) -> bool:
        """Never waits. Returns whether more may follow at once; if not, `drain` is awaited first."""

    async def drain(self) -> None: ...


class EventStream:
    """Listens to a generation, and writes its events.

    Only pings are written before the first delta, so an early failure can usually still have its own HTTP status.
    """

    def __init__(self, reply: Reply, choices: int, output: Output, on_first: Callable[[], None] = lambda: None) -> None:
        """`on_first` is called at the first delta."""
        self.has_begun = False
        self.reply = reply
        self._output = output
        self._on_first = on_first
        self._is_open = False
        self._unfinished = set(range(choices))
        self._last: tuple[int, Delta] | None = None

    def take_over(self, early: "EventStream") -> None:
        """Continue the stream that `early` began with the pings of an `unplanned_reply`."""
        self.has_begun = early.has_begun
        self.reply.take_over(early.reply)

    def ping(self) -> None:
        self.has_begun = True
        self._output.write(self.reply.ping(min(self._unfinished)))

    def deliver(self, choice: int, delta: Delta) -> bool:
        if not self._is_open:
            self.has_begun = self._is_open = True
            self._on_first()
            self._output.write(self.reply.opening())
        if delta.finish:
            if len(self._unfinished) == 1:
                self._last = choice, delta
                return True
            self._unfinished.remove(choice)
        return self._output.write(self.reply.chunks(choice, delta))

    def deliver_plain(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> bool:
        return self._output.write(self.reply.plain_chunk(choice, run, token, logprob))

    async def drain(self) -> None:
        await self._output.drain()

    def ending(self, turns: list[Turn]) -> Encoded:
        """The last chunk and the closing events.

        The last chunk is held back until now, so that a turn is stored before its client sees the reply as done.
        """
        assert self._last
        return joined([self.reply.chunks(*self._last), self.reply.closing(turns)])


def unplanned_reply(request: Request, plan_id: str, created: int) -> Reply:
    """A reply for a request that has no plan yet. It has no prompt and no choices, so it can only ping or fail."""
    ask = replace(request.ask, resume_ids=[])
    plan = Plan(
        ask=ask,
        prompts=[],
        options=Options(),
        vocabulary=_NO_TOKENS,
        created=created,
        model=ask.model or "",
        id=plan_id,
    )
    return request.reply(Generation(plan))
