"""Whether parsers read the sample turns back exactly."""

import json
import re
from collections.abc import Iterable
from functools import cache

from tokenkeep import Completion, Keeper, Options, Step
from tokenkeep.options import MarkerMode
from tokenkeep.parsing.bodies.json import load

from ...encoding.encoder import Encoder
from .turns import TOOLS, WrittenTurn


class Reader:
    def __init__(self, encoder: Encoder, markers: MarkerMode, answers: Iterable[WrittenTurn]) -> None:
        self._vocabulary = encoder.vocabulary
        self._encode = cache(encoder.encode_more)
        self._markers = markers
        idle = self._vocabulary.special.intersection(self._encode("".join(turn.output for turn in answers)))
        self._idle = re.compile("|".join(re.escape(self._vocabulary.pieces[token].decode()) for token in idle))
        """The special tokens that stand around any answer, and so are no part of a call."""

    def reads_reasoning(self, name: str | None, turns: Iterable[WrittenTurn]) -> bool:
        """Whether this parser reads the reasoning back. The content is compared only in turns without calls."""
        options = Options(reasoning_parser=name, markers=self._markers)
        for turn in turns:
            if turn.calls and not turn.reasoning:
                continue
            read = self._read(options, turn)
            if not read or read.reasoning.strip() != turn.reasoning:
                return False
            if not turn.calls and (read.content.strip() != turn.content or read.finish.warnings):
                return False
        return True

    def reads_calls(self, name: str, reasoning: str | None, turns: Iterable[WrittenTurn]) -> bool:
        options = Options(
            reasoning_parser=reasoning,
            tool_call_parser=name,
            tools=TOOLS,
            markers=self._markers,
            repairs=False,
            skip_special_tokens=False,  # or a format with other markers would pass
        )
        for turn in turns:
            read = self._read(options, turn)
            if not read or read.finish.warnings:
                return False
            # Compare as JSON, since in Python 1 equals True.
            got = json.dumps([(call.name, load(call.arguments)) for call in read.calls], sort_keys=True)
            if got != json.dumps(turn.calls, sort_keys=True):
                return False
            # Some templates show the text beside a call as reasoning.
            if read.reasoning.strip() + self._idle.sub("", read.content).strip() != turn.reasoning + turn.content:
                return False
        return True

    def _read(self, options: Options, turn: WrittenTurn) -> Completion | None:
        try:
            keeper = Keeper(self._vocabulary, options, self._encode(turn.prompt))
        except ValueError:  # the parsers cannot be combined, or to them the prompt ends inside a call
            return None
        # The token that a step stops on is not read, so any serves as the EOS.
        return Completion.of([keeper.feed(Step([*self._encode(turn.output), 0], finish="stop"))])
