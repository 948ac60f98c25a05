"""One reply through a postprocessor, with no sockets: from the engine's steps to the stream's bytes."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from tokenkeep import Options, Step, Vocabulary
from tokenkeep.declarations import Series
from tokenkeep.families import TOOL_FORMATS
from tokenkeep.options import ParserPath
from tokenkeep_frontend.api.chat import CHAT
from tokenkeep_frontend.api.dialect import Reply
from tokenkeep_frontend.engines.base import Prompt
from tokenkeep_frontend.generation.generation import Generation
from tokenkeep_frontend.generation.plan import Plan
from tokenkeep_frontend.pacing.pieces import Encoded

from .workloads import REASONING_PARSER, STOPS, Workload, logprob, ranking

Input = TypeVar("Input")


class Case(Struct, frozen=True):
    workload: Workload
    alternatives: int | None = 0
    stops: bool = False
    step: int = 1

    @property
    def request(self) -> dict[str, Any]:
        return self.workload.request(self.alternatives, stop=list(STOPS) if self.stops else [])

    def steps(self) -> list[Step]:
        ids, count, steps = self.workload.ids, self.alternatives, []
        for start in range(0, len(ids), self.step):
            positions = range(start, min(start + self.step, len(ids)))
            logprobs = () if count is None else list(map(logprob, positions))
            alternatives = [ranking(ids, position, count) for position in positions] if count else ()
            steps.append(Step(ids[start : positions.stop], logprobs, alternatives))
        steps[-1].finish = "stop"
        return steps

    def start(self, vocabulary: Vocabulary, path: ParserPath) -> tuple[Generation, Reply]:
        request, calls = CHAT.read(self.request), self.workload.tool_parser
        options = Options(
            reasoning_parser=calls if isinstance(TOOL_FORMATS[calls], Series) else REASONING_PARSER,
            tool_call_parser=calls,
            parser_path=path,
            tools=self.request.get("tools", ()),
            stop=self.request["stop"],
        )
        plan = Plan(ask=request.ask, prompts=[Prompt([0])], options=options, vocabulary=vocabulary, model="scripted")
        generation = Generation(plan)
        return generation, request.reply(generation)


def as_bytes(data: Encoded) -> bytes:
    return data if isinstance(data, bytes) else b"".join(data)


def timed(process: Callable[[Input], bytes], steps: Sequence[Input]) -> tuple[float, bytes]:
    """The CPU seconds that it takes to process the steps, and the stream that results."""
    gc.freeze()  # the collector stays on, but does not walk the benchmark's own objects
    started = time.process_time()
    chunks = [process(step) for step in steps]
    seconds = time.process_time() - started
    gc.unfreeze()
    return seconds, b"".join(chunks)


def run_tokenkeep(vocabulary: Vocabulary, path: ParserPath, case: Case) -> tuple[float, bytes]:
    generation, reply = case.start(vocabulary, path)
    keeper = generation.plan.keeper(0)
    return timed(lambda step: as_bytes(reply.chunks(0, keeper.feed(step))), case.steps())
