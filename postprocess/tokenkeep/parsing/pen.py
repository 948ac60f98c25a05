"""Writing marks."""

from collections.abc import Iterable
from copy import copy
from typing import Self

from ..ledger import Ledger
from ..marks import Mark, Rest, Run, RunKind
from ..options import Options


class Pen:
    """Marks the ledger's bytes from left to right. Special tokens in prose are markup, unless `visible` holds them."""

    def __init__(self, ledger: Ledger, options: Options, visible: Iterable[bytes]) -> None:
        self.marks: list[Mark] = []
        self.marked = 0
        self.rest: Rest | None = None
        """A reader that has marked all the bytes so far may say here how it will treat the next ones."""
        self._ledger = ledger
        self._special = ledger.vocabulary.special if options.skip_special_tokens else frozenset()
        self._visible = b"\0".join(visible)
        self._shown_from: int | None = None

    def mark(self, kind: RunKind, end: int) -> None:
        if end > self.marked:
            self.marked = end
            self.marks.append(Run(kind, end))

    def say(self, kind: RunKind, end: int) -> None:
        """Mark prose up to `end`. Hidden special tokens within it become markup."""
        ledger = self._ledger
        if self.marked < ledger.last_added_end and self.marked < end:
            for start in ledger.offsets[ledger.token_at(self.marked) : ledger.tokens_before(end)]:
                if start in ledger.added and (after := self.hidden_until(start)) > start:
                    self.mark(kind, start)
                    self.mark("markup", min(after, end))
        if end > self.marked:
            self.marked = end
            self.marks.append(Run(kind, end))

    def frame(self, end: int) -> None:
        """Mark the bytes beside a call: as `framing` if they are all white space, or else as markup."""
        self.mark("framing" if self._ledger.raw[self.marked : end].isspace() else "markup", end)

    def hidden_until(self, offset: int) -> int:
        """The end of the hidden token that starts at `offset`, or `offset` if there is none."""
        token = self._ledger.added.get(offset, -1)
        piece = self._ledger.vocabulary.pieces[token]
        hidden = token in self._special and piece not in self._visible and offset != self._shown_from
        return offset + len(piece) if hidden else offset

    def show_last_token(self) -> None:
        """Keep the last token visible even if it is special. This is for a stop token that stays in the text."""
        self._shown_from = self._ledger.offsets[-2]

    def draft(self) -> Self:
        """A pen whose marks count only if they are adopted."""
        draft = copy(self)
        draft.marks = []
        return draft

    def adopt(self, draft: Self) -> None:
        self.marks += draft.marks
        self.marked = draft.marked
