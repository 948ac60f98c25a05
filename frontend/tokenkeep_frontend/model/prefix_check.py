"""Whether the tokens that a client gave for a conversation's past are plainly another's.

They replace the messages, so any that they lack would vanish without a word. Rendering again would not give the same
text, so each message is looked for by a run of its words that no template would have changed.
"""

import re
import unicodedata
from collections import Counter

from tokenkeep import Vocabulary
from tokenkeep.events import Notice

from .messages import Message

_WORDS = re.compile(r"\w+(?: \w+){0,30}")
_SEARCHED = 2000  # characters of a message


def check_prefix(prefix: list[int], messages: list[Message], rendered: str, vocabulary: Vocabulary) -> Notice | None:
    """`messages` are those that `prefix` stands for. What `rendered` lacks of the others' words, the template drops."""
    in_rendered, in_prefix = _Search(rendered), _Search(vocabulary.join(prefix).decode(errors="replace"))
    # An answer was delivered without the special tokens in it.
    shown = (token for token in prefix if token not in vocabulary.special)
    in_answers = _Search(vocabulary.join(shown).decode(errors="replace"))
    for index, message in enumerate(messages):
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        for words in _signs(message):
            if is_answer:
                is_missing = not in_answers.finds_another(words)
            else:
                is_missing = in_rendered.finds_another(words) and not in_prefix.finds_another(words)
            if is_missing:
                problem = f"the given tokens lack messages[{index}], so the model did not see it"
                return Notice("prefix_mismatch", f"{problem}: are they of an earlier turn, or another conversation?")
    return None


class _Search:
    """Agents repeat themselves, so words that were found once must be found once more."""

    def __init__(self, text: str) -> None:
        self._text = _normal(text)
        self._searched: Counter[str] = Counter()

    def finds_another(self, words: str) -> bool:
        at = self._text.find(words, self._searched[words])
        if at >= 0:
            self._searched[words] = at + len(words)
        return at >= 0


def _signs(message: Message) -> list[str]:
    if "tool_calls" in message:  # its text may have stood on both sides of a call
        return [_normal(call["function"]["name"]) for call in message["tool_calls"]]
    if message["role"] == "assistant":  # templates cut reasoning from the front, but not the last words
        return _WORDS.findall(_normal(message["content"][-_SEARCHED:]).rpartition(">")[2])[-1:]
    runs = _WORDS.findall(_normal(message["content"][:_SEARCHED]))
    return [max(runs, key=len)] if runs else []


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text)  # as some tokenizers do
