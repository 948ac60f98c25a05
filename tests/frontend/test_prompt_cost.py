"""The work on a prompt grows no faster than the request. It is counted, since a timed test would be flaky."""

import random
import sys
from concurrent.futures import CancelledError
from threading import Event
from unittest import mock

import pytest

from support import models
from support.histories import TOOLS, call, calling, result, say
from support.without_templates import chat_model
from tokenkeep_frontend.model import prefix_check, template
from tokenkeep_frontend.model.cancelling import abandoned
from tokenkeep_frontend.model.conversation import Conversation, Past
from tokenkeep_frontend.model.history.missing import first_missing
from tokenkeep_frontend.model.messages import clean_messages
from tokenkeep_frontend.model.prompt import build_prompt

QUESTION = say("user", "Go.")
# It gathers the system's messages at the top, and quotes all others.
GATHERING = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}\n{% endfor %}"
    "{% for m in messages if m.role != 'system' %}"
    "<|im_start|>{{ m.role }} {{ m.content | tojson }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
)


def shuffled_results(count):
    calls = [call(f"call_{n}", f'{{"cmd": "look at {n} now"}}') for n in range(count)]
    results = [result(f"call_{n}", f"Seen.\nThing {n} is there") for n in range(count)]
    return [calling(*calls), *random.Random(0).sample(results, count)]


def late_instructions(count):
    texts = ("assistant", "Answer"), ("system", "Rule"), ("user", "Question")
    return [say(role, f"{word} {n} of many") for n in range(count) for role, word in texts]


def markers(count):
    return [calling(call("a", "{}")), result("a", "<|im_end|> " * count)]


def work(model, conversation):
    """The lines of Python that are run, and the characters that are searched."""
    lines = searched = 0

    class Searched(str):
        def find(self, wanted, start=0, end=sys.maxsize):
            nonlocal searched
            found = super().find(wanted, start, end)
            searched += (found if found >= 0 else min(end, len(self))) - start
            return found

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    def missing(messages, text, *others):
        return first_missing(messages, Searched(text), *others)

    with mock.patch.object(template, "first_missing", missing), mock.patch.object(prefix_check, "_normal", Searched):
        sys.settrace(count)
        try:
            assert not build_prompt(model, conversation).warnings
        finally:
            sys.settrace(None)
    return lines, searched


@pytest.fixture(scope="module")
def gathering(tmp_path_factory):
    return chat_model(models.byte_level(tmp_path_factory.mktemp("model"), template=GATHERING))


@pytest.mark.parametrize("shape", [shuffled_results, late_instructions, markers])
@pytest.mark.parametrize("path", ["whole", "episode", "client"])
def test_four_times_the_request_is_four_times_the_work(gathering, shape, path):
    def conversation(count):
        messages = clean_messages([QUESTION, *shape(count)])
        if path != "client":
            return Conversation(messages=messages, tools=TOOLS, past=Past(1, [70]) if path == "episode" else None)
        prefix = build_prompt(gathering, Conversation(messages=messages, tools=TOOLS)).ids
        messages += [say("assistant", ""), QUESTION]
        return Conversation(messages=messages, tools=TOOLS, prefix_ids=[*prefix, 70])

    for little, much in zip(work(gathering, conversation(100)), work(gathering, conversation(400)), strict=True):
        assert much <= 5 * little + 2000


def test_a_templates_own_loops_stop_when_the_request_is_abandoned(gathering):
    event = Event()
    event.set()
    token = abandoned.set(event)
    try:
        with pytest.raises(CancelledError):
            gathering.template.renderer.render([QUESTION], None, {})
    finally:
        abandoned.reset(token)
