"""A streamed reply: each delta is encoded and written as it comes."""

from typing import Protocol

from tokenkeep import Delta
from tokenkeep.plain import PlainRun

from ..generation.turn import Turn
from ..pacing.pieces import Encoded, joined
from .dialect import Reply


class Output(Protocol):
    def write(self, data: Encoded) -> bool:
        """Never waits. Returns whether more may follow at once; if not, `drain` is awaited first."""

    async def drain(self) -> None: ...


class EventStream:
    """A generation's listener. Nothing is written before the first delta, so an early failure has its own status."""

    def __init__(self, reply: Reply, choices: int, output: Output) -> None:
        self.has_begun = False
        self._reply = reply
        self._output = output
        self._unfinished = choices
        self._last_chunks: Encoded = b""

    def deliver(self, choice: int, delta: Delta) -> bool:
        if not self.has_begun:
            self.has_begun = True
            self._output.write(self._reply.opening())
        chunks = self._reply.chunks(choice, delta)
        if delta.finish:
            self._unfinished -= 1
            if not self._unfinished:
                self._last_chunks = chunks
                return True
        return self._output.write(chunks)

    def deliver_plain(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> bool:
        return self._output.write(self._reply.plain_chunk(choice, run, token, logprob))

    async def drain(self) -> None:
        await self._output.drain()

    def ending(self, turns: list[Turn]) -> Encoded:
        """The last finish is held back for this, so that what must be stored is, before a client takes it as done."""
        return joined([self._last_chunks, self._reply.closing(turns)])
