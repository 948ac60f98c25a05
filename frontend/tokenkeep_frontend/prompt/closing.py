"""Finds the markup that is missing from a turn that was cut short."""

import secrets
from collections.abc import Sequence

from tokenkeep import Options
from tokenkeep.parsing.series import headers_of, open_message
from tokenkeep.parsing.start import find_start

from ..core.conversation import Conversation, Prefix
from ..core.messages import Assistant, calls_of
from .template import Template

_THOUGHT, _ANSWER = (f"{name}{secrets.token_hex(12)}" for name in ("thought", "answer"))


def unwritten(template: Template, prefix: Sequence[int], markup: list[int]) -> list[int]:
    """The part of `markup` that the prefix does not end in. Bytes are compared, since the model's tokens may differ."""
    vocabulary = template.encoder.vocabulary
    whole, but_last = vocabulary.join(markup), vocabulary.join(markup[:-1])
    tail = vocabulary.join(prefix[-len(whole) :])
    # Text that spells the beginning of a marker's token is not that token.
    shortest = len(vocabulary.pieces[markup[0]]) if markup[0] in vocabulary.added else 1
    for written in range(len(but_last), shortest - 1, -1):
        if tail.endswith(whole[:written]):
            return template.encoder.encode_more(whole[written:].decode(errors="ignore"))
    return markup


def close_of_reasoning(template: Template, conversation: Conversation, prefix: Prefix, end: list[int]) -> list[int]:
    """If the prefix ends inside reasoning, the tokens that lead from there to an empty answer, before `end`."""
    assert prefix.message is not None
    message = conversation.messages[prefix.message]
    markers = _markers_to_answer(template, prefix.ids, has_text=bool(message.text.strip()))
    if not markers or calls_of(message):
        return []
    vocabulary, closer = template.encoder.vocabulary, markers[0]
    if vocabulary.join(end).startswith(closer.encode()):  # as in Harmony, where one marker ends any message
        return []
    sample = template.render_sample(conversation, Assistant(reasoning=_THOUGHT, text=_ANSWER))
    between = sample.partition(_THOUGHT)[2].partition(_ANSWER)[0]
    if not between.lstrip().startswith(closer) or _ANSWER not in sample:  # the template does not show reasoning
        between = "".join(markers)
    space, _, rest = between.partition(closer)
    whole = template.encoder.encode_more(closer + rest)
    lacking = unwritten(template, prefix.ids, whole)
    if lacking != whole or vocabulary.join(prefix.ids[-1:]).endswith(space.encode()):
        return lacking
    return template.encoder.encode_more(between)


def _markers_to_answer(template: Template, ids: Sequence[int], *, has_text: bool) -> tuple[str, ...]:
    """The markers from the reasoning's closer to the answer's start. Empty unless `ids` end inside reasoning."""
    vocabulary, format = template.encoder.vocabulary, template.format
    if series := format.series:
        headers = headers_of(series)
        header, is_whole = headers.split(open_message(vocabulary, series, ids))
        if is_whole and headers.is_reasoning(header):
            return series.end, series.between, series.start, series.role, *series.answer
    elif format.block:
        options = Options(continue_final_message=has_text)  # an opener that follows words of the answer is text
        if find_start(vocabulary, options, format, ids).place == "reasoning":
            return format.block.close, format.block.answer_open
    return ()
