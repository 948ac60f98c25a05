"""Learns how reasoning is marked. If a template drops reasoning, this weighs the other evidence for each marker."""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import chain, product

from tokenkeep import Vocabulary
from tokenkeep.declarations import Block, literals

from ...prompt.samples import SAMPLE_QUESTION
from ...prompt.template import Template
from .parts import pairs_around_parts
from .phrases import between, shared_start
from .turns import ANSWER, OF_REASONING, THOUGHT, WORDS, Turns

_TAG = re.compile(r"<[^\s<>]+>|\[/?\w+\]|◁/?\w+▷")
_MIRRORS = (("/", ""), ("end", "start"), ("end", "begin"), ("END", "START"), ("END", "BEGIN"))
"""Replacements that turn a closer into its opener, as `</think>` into `<think>`."""


class Sign(IntEnum):
    NONE = 0
    IN_VOCABULARY = 1
    IN_TEMPLATE = 2
    ACTED_ON = 3
    """The template opens the block in a prompt, cuts it out of a history, or wraps a content part in it."""


class Blocks:
    def __init__(self, template: Template, vocabulary: Vocabulary, turns: Turns) -> None:
        self._template, self._vocabulary, self._turns = template, vocabulary, turns
        self._text = "\n".join((template.source, *turns.prompts, turns.answered))
        self._of_parts = [] if turns.shows_reasoning else list(pairs_around_parts(template))

    def learn(self) -> Iterator[Block]:
        """Yields candidate blocks, which the caller tests against the sample turns."""
        pairs = self._shown_pair() if self._turns.shows_reasoning else chain(self._of_parts, self._mirrored_pairs())
        for opener, closer in pairs:
            lone_close = any(
                turn.output.lstrip().startswith(closer) and opener not in turn.prompt for turn in self._turns.answers
            )
            yield Block(opener, closer, *self._wrapper(opener, closer), lone_close=lone_close)

    def sign_of(self, block: Block) -> Sign:
        if self.is_prompted(block) or self._is_cut_out(block) or (block.open, block.close) in self._of_parts:
            return Sign.ACTED_ON
        if not OF_REASONING.search(block.open):
            return Sign.NONE
        if any(marker.decode() in self._text for marker in block.markers):
            return Sign.IN_TEMPLATE
        has_tokens = None not in map(self._vocabulary.marker_id, literals((block.open, block.close)))
        return Sign.IN_VOCABULARY if has_tokens else Sign.NONE

    def is_prompted(self, block: Block) -> bool:
        """Whether a prompt ends in the block, open or empty. An opener before every past answer is only a header."""
        turns = self._turns
        if turns.answered.partition(ANSWER)[0].rstrip().endswith(block.open):
            return False
        ending = re.compile(rf"{re.escape(block.open)}\s*({re.escape(block.close)}\s*)?\Z")
        return any(map(ending.search, turns.prompts))

    def _is_cut_out(self, block: Block) -> bool:
        if block.close not in self._text:
            return False
        raw = {"role": "assistant", "content": f"{block.open}{WORDS}{block.close}{ANSWER}"}
        text = self._template.apply([SAMPLE_QUESTION.as_chat(), raw, SAMPLE_QUESTION.as_chat()], {})
        return ANSWER in text and WORDS not in text

    def _shown_pair(self) -> Iterator[tuple[str, str]]:
        phrases = self._turns.phrases
        turn = next(turn for turn in self._turns.all if turn.reasoning)
        before, _, after = turn.output.partition(THOUGHT)
        closers, prompted = phrases.of(after.partition(ANSWER)[0].strip()), phrases.of(turn.prompt.strip())
        if not closers or not (before.strip() or prompted):
            return
        mirror = closers[0].replace("/", "", 1)
        if before.strip():
            yield before.strip(), closers[0]
        else:
            yield mirror if prompted[-1].endswith(mirror) else prompted[-1], closers[0]

    def _mirrored_pairs(self) -> Iterator[tuple[str, str]]:
        tokens = self._vocabulary.join(self._vocabulary.added).decode(errors="replace")
        tags = {*_TAG.findall(self._text), *_TAG.findall(tokens)}
        # A template that opens a block in its prompts may never write the closer.
        tags |= {f"</{tag[1:]}" for tag in tags if re.fullmatch(r"<[\w:]+>", tag) and OF_REASONING.search(tag)}
        for closer, (closing, opening) in product(sorted(tags), _MIRRORS):
            opener = closer.replace(closing, opening, 1)
            if opener != closer and (opener in tags or closing == "/"):
                yield opener, closer

    def _wrapper(self, opener: str, closer: str) -> tuple[str, str, str]:
        """The markup before an answer, after the answer, and after any calls at the end of the turn."""
        turns = self._turns
        if not turns.answers:
            return "", "", ""
        before, _, after = turns.answers[0].output.partition(ANSWER)
        answer_open = before.rpartition(closer)[2].strip().removeprefix(opener)
        answer_close = after = after.strip()
        for turn in turns.plain_calls:
            if turn.content:
                before_call = between(turn.output, turn.content, turn.calls[0].name).strip()
                answer_close = "".join(shared_start(turns.phrases.of(after), turns.phrases.of(before_call)))
        return answer_open, answer_close, after.removeprefix(answer_close).strip()
