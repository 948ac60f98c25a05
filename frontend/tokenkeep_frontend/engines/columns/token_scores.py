"""The logprobs of tokens that a request names, at each position."""

from typing import Any, ClassVar

from tokenkeep.columns import Columns
from tokenkeep.events import Alternatives

from ...errors import engine_fault
from ...pacing.pieces import long_array
from ..base import Column, Fetch
from ..sglang.wire import ROWS

TOKEN_SCORES = "token_scores"  # recordings hold this name


class TokenScores(Column, frozen=True):
    lists: ClassVar = {"output_token_ids_logprobs": ROWS}

    token_ids: tuple[int, ...]

    def request_fields(self) -> dict[str, Any]:
        return {"token_ids_logprob": self.token_ids}

    def read(self, ids: list[int], *lists: list[Any]) -> Columns:
        return {TOKEN_SCORES: self.checked(lists[0])}

    def meta_info(self, columns: Columns, total: int) -> dict[str, Any]:
        return {"output_token_ids_logprobs": long_array(map(triples, columns[TOKEN_SCORES]), len(self.token_ids))}

    def checked(self, rows: list[Any]) -> list[Any]:
        if any(tuple(token for _, token in row) != self.token_ids for row in rows):
            raise engine_fault("sent the logprobs of other tokens than those of token_ids_logprob")
        return rows


def scored_ids(fetch: Fetch) -> tuple[int, ...]:
    """The IDs in `token_ids_logprob`, if any. If the prompt is scored, they are scored at its positions too."""
    column = fetch.column(TokenScores)
    return column.token_ids if column else ()


def triples(row: Alternatives) -> list[tuple[float, int, None]]:
    """A row in SGLang's format: (logprob, token ID, text), with no text."""
    return [(logprob, token, None) for logprob, token in row]
