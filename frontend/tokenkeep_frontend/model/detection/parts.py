"""Reasoning that a template shows only as a typed part of a message's content, under names of its own."""

import re
from collections.abc import Iterator
from itertools import product

from ...prompt.samples import SAMPLE_QUESTION
from ...prompt.template import Template
from .phrases import between
from .turns import ANSWER, OF_REASONING, THOUGHT

_TYPE = re.compile(r"""type['"\])]*\s*==\s*['"](\w+)""")
_FIELD_OF_CONTENT = re.compile(r"""content['"\]]*(?:\.|\[['"])(\w+)""")


def pairs_around_parts(template: Template) -> Iterator[tuple[str, str]]:
    """Yields the opener and the closer around a reasoning part. The names to try come from the template's source."""

    def render(content: object) -> str:
        text = template.apply([SAMPLE_QUESTION.as_chat(), {"role": "assistant", "content": content}], {})
        return text.rpartition(SAMPLE_QUESTION.text)[2]

    types = sorted(set(_TYPE.findall(template.source)))
    fields = ["", *sorted(set(_FIELD_OF_CONTENT.findall(template.source)))]
    header = render(ANSWER).partition(ANSWER)[0]
    for of_thought, of_answer, field in product(filter(OF_REASONING.search, types), types, fields):
        parts = [_part(of_thought, THOUGHT), _part(of_answer, ANSWER)]
        text = render({field: parts} if field else parts)
        if of_thought != of_answer and text.startswith(header) and ANSWER in text.partition(THOUGHT)[2]:
            opener = text.removeprefix(header).partition(THOUGHT)[0].strip()
            closer = between(text, THOUGHT, ANSWER).strip()
            if opener and closer:
                yield opener, closer


def _part(kind: str, text: str) -> dict[str, str]:
    return {"type": kind, "text": text, kind: text}
