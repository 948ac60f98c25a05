"""The work on a prompt grows no faster than the request. It is counted, since a timed test would be flaky."""

import random
from concurrent.futures import CancelledError

import pytest

from support import models
from support.cost import lines_run
from support.frontend import client_that_leaves, searches
from support.histories import TOOLS, call, calling, result, say
from support.processes import warnings_in
from support.without_templates import chat_model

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


def work(make_prompt):
    """The lines of Python that are run, and the characters that are searched."""
    with searches() as searched:
        lines = lines_run(make_prompt)
    assert searched
    return lines, sum(searched)


@pytest.fixture(scope="module")
def gathering(tmp_path_factory):
    return chat_model(models.byte_level(tmp_path_factory.mktemp("model"), template=GATHERING))


@pytest.mark.parametrize("shape", [shuffled_results, late_instructions, markers])
@pytest.mark.parametrize("path", ["whole", "episode", "client"])
def test_four_times_the_request_is_four_times_the_work(gathering, shape, path):
    def cost(count):
        body = {"messages": [QUESTION, *shape(count)], "tools": TOOLS}
        if path == "episode":
            return work(lambda: gathering.prompt_in_episode(1, [70], **body))
        if path == "client":
            body["required_prefix_token_ids"] = [*gathering.tokenize(**body)["tokens"], 70]
            body["messages"] += [say("assistant", ""), QUESTION]

        def make_prompt():
            assert warnings_in(gathering.tokenize(**body)) == []

        return work(make_prompt)

    for little, much in zip(cost(100), cost(400), strict=True):
        assert much <= 5 * little + 2000


def test_a_templates_own_loops_stop_when_the_request_is_abandoned(tmp_path):
    looping = "{% if loops %}{% for m in messages %}{% endfor %}{{ raise_exception('it ran on') }}{% endif %}"
    model = chat_model(models.byte_level(tmp_path, template=looping + GATHERING))
    with client_that_leaves() as leave, model.renderings(before=leave), pytest.raises(CancelledError):
        model.prompt(messages=[QUESTION], chat_template_kwargs={"loops": True})
