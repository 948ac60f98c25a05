"""A tokenizer class that makes prompts in its own `apply_chat_template`, as Kimi K3's does.

Such a class encodes a prompt piece by piece, and users' text without special tokens. So its text would not encode to
its IDs: the IDs are asked for, and the text is made from them.
"""

import inspect
import secrets
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from ...core.conversation import Tool
from ...encoding.encoder import Encoder
from ..escaping import as_written, map_strings, visible
from ..samples import SAMPLE_QUESTION, TemplateMessage
from .base import source_for

# Kimi K3's class takes this for an image's place, wherever it stands. SGLang spaces it out in the same way.
_PLACEHOLDER, _SPACED_PLACEHOLDER = "<|kimi_image_placeholder|>", "<| kimi_image_placeholder |>"


def makes_own_prompts(tokenizer: Any) -> bool:
    """Whether the class makes prompts itself. Kimi K2's does not: it only prepares arguments for a Jinja template."""
    template, tokenizer.chat_template = tokenizer.chat_template, None
    try:
        return SAMPLE_QUESTION.text in tokenizer.apply_chat_template([SAMPLE_QUESTION.as_chat()], tokenize=False)
    except Exception:  # a model's own code raises all kinds
        return False
    finally:
        tokenizer.chat_template = template


class TokenizerClass:
    def __init__(self, tokenizer: Any, encoder: Encoder) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self.name = f"{type(tokenizer).__name__}.apply_chat_template"
        self.source = source_for(self.name)
        self.code = inspect.getsource(tokenizer.apply_chat_template)
        self._lets_markers_in = self._takes_text_for_markers()
        self.renders_messages_apart = not self._lets_markers_in

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        variables = {"add_generation_prompt": False} | arguments
        if variables.get("reasoning_effort") not in (None, "none"):
            variables.setdefault("thinking_effort", variables["reasoning_effort"])  # Kimi K3's name for it
        if not variables.pop("continue_final_message", False):
            return self._text(messages, tools, variables)
        # The class always closes a message, so the prompt is cut where the final one's text begins.
        *earlier, final = messages
        sentinel = f"text{secrets.token_hex(12)}"
        text = self._text([*earlier, final | {"content": sentinel}], tools, variables, until=sentinel)
        return text + str(final["content"])

    def _text(
        self, messages: list[TemplateMessage], tools: list[Tool] | None, variables: dict[str, Any], until: str = ""
    ) -> str:
        given = [messages, tools, variables]
        # The class would encode escaped markers as tokens, so ask it for text.
        if self._lets_markers_in and as_written(given) != map_strings(given, visible):
            text: str = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
            return text[: text.index(until)] if until else text
        ids = self._ids(messages, tools, variables)
        return self._before(until, ids) if until else self._encoder.text_of(ids)

    def _ids(self, messages: list[TemplateMessage], tools: list[Tool] | None, variables: dict[str, Any]) -> list[int]:
        messages, tools, variables = map_strings(messages, _cleaned), as_written(tools), as_written(variables)
        ids = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=True, return_dict=False, **variables)
        return list(ids)

    def _before(self, word: str, ids: list[int]) -> str:
        vocabulary = self._encoder.vocabulary
        text = vocabulary.join(ids)
        start = text.index(word.encode())
        offsets = [0, *accumulate(len(vocabulary.pieces[token]) for token in ids)]
        whole = bisect_right(offsets, start) - 1  # the word may begin inside a token
        return self._encoder.text_of(ids[:whole]) + text[offsets[whole] : start].decode()

    def _takes_text_for_markers(self) -> bool:
        vocabulary = self._encoder.vocabulary

        def markers_for(text: str) -> int:
            ids = self._ids([{"role": "user", "content": text}], None, {})
            return sum(token in vocabulary.added for token in ids)

        return markers_for(vocabulary.join(vocabulary.eos).decode()) > markers_for("Words.")


def _cleaned(text: str) -> str:
    return str(as_written(text)).replace(_PLACEHOLDER, _SPACED_PLACEHOLDER)
