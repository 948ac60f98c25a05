"""The elements of a structural tag."""

import re
from typing import Any

from tokenkeep import Vocabulary

Rule = dict[str, Any]


def sequence(*rules: Rule) -> Rule:
    return {"type": "sequence", "elements": list(rules)}


def either(*rules: Rule) -> Rule:
    return {"type": "or", "elements": list(rules)}


def optional(rule: Rule) -> Rule:
    return {"type": "optional", "content": rule}


def star(rule: Rule) -> Rule:
    return {"type": "star", "content": rule}


def regex(pattern: str) -> Rule:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: Any) -> Rule:
    return {"type": "json_schema", "json_schema": schema}


def constant(text: str) -> Rule:
    return {"type": "const_string", "value": text}


def token(number: int) -> Rule:
    """One token, by its ID.

    XGrammar 0.2.7 caches masks by a rule's shape, and leaves token IDs out of the shape. Its own `token` element
    therefore gets the mask of whichever token an earlier request had in that place. The branch that can never
    match gives each ID a shape of its own.
    """
    return {"type": "grammar", "grammar": f'root ::= Token({number}) | never "{number}"\nnever ::= never "-"'}


class Speller:
    """Writes a format's literals, with its markers as the tokens that they are, unless `as_tokens` is false."""

    def __init__(self, vocabulary: Vocabulary, *, as_tokens: bool) -> None:
        added = vocabulary.added if as_tokens else ()
        self._ids = {vocabulary.pieces[each].decode(): each for each in added if vocabulary.pieces[each].strip()}

    def __call__(self, *parts: str) -> Rule:
        pieces = self._split("".join(parts))
        rules = [token(self._ids[piece]) if piece in self._ids else constant(piece) for piece in pieces]
        return sequence(*rules) if rules else constant("")

    def text_without(self, *markers: str) -> Rule:
        """Any text that lacks these markers.

        Each marker is excluded only through its first added token, because XGrammar reads a token as text wherever it
        may be text.
        """
        excluded = []
        for pieces in map(self._split, markers):
            end = next((index + 1 for index, piece in enumerate(pieces) if piece in self._ids), len(pieces))
            excluded.append("".join(pieces[:end]))
        return {"type": "any_text", "excludes": list(dict.fromkeys(excluded))}

    def _split(self, text: str) -> list[str]:
        present = sorted((marker for marker in self._ids if marker in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return list(filter(None, pieces))
