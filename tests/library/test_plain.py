"""A plain run gives the deltas that the keeper would have."""

import random

import pytest
from hypothesis import settings

from support.slips import TOOLS
from support.writers import WRITERS, markers_for, parsers_of, split_at_random, write_turn
from tokenkeep import CallPart, Keeper, Step
from tokenkeep.keeper import plain_run
from tokenkeep.steps import merge, regroup
from tokenkeep.testing import Stream

WORDS = [
    *["one", " two", "  ", "\n"] * 4,
    "\n\n",
    "\n\n\n",
    '"',
    "'",
    "\\",
    "\\n",
    "é",
    "🍵",
    "<",
    "{",
    "}",
    "sh",
    "```",
]


def new_keeper(stream, resumed):
    keeper = Keeper(stream.vocabulary, stream.options)
    if resumed:
        keeper.resume(merge(stream.steps[:resumed]).ids)
    return keeper


def take(run, step):
    if len(step.ids) == 1 and not (step.finish or step.alternatives) and run.take_token(step.ids[0], step.logprobs[0]):
        return run.last_delta()
    return run.take(step)


def with_plain_runs(stream, resumed=0):
    """The deltas after so many resumed steps, and for each whether a run gave it."""
    keeper, run, deltas, taken = new_keeper(stream, resumed), None, [], []
    for step in stream.steps[resumed:]:
        delta = take(run, step) if run else None
        taken.append(delta is not None)
        if delta is None:
            if run and run.ids:
                run.confirm(keeper.feed(run.as_step()))
            delta = keeper.feed(step)
            run = plain_run(keeper)
        deltas.append(delta)
        if delta.finish:
            break
    return deltas, taken


def random_stream(style, chance):
    def text():
        return "".join(chance.choices(WORDS, k=chance.randrange(20)))

    mode = {"markers": chance.choice(["token", "text"]), "parser_path": chance.choice(["unified", "unified", "jail"])}
    calls = [("sh", {"text": text(), "list": [text()], "name": text()}) for _ in range(chance.randrange(3))]
    pieces = split_at_random(write_turn(style, text(), text(), calls), style, mode, chance)
    for _ in range(chance.choice([0, 0, 1, 3])):
        start = chance.randint(0, len(pieces))
        pieces[start : start + chance.randrange(3)] = [chance.choice([*markers_for(style), b"", b"\n", b"\xff"])]
    stops = {
        "stop": chance.choice([[], [], ["e t"], ["\n\nsh"], ["o\n"]]),
        "stop_scope": chance.choice(["content", "all"]),
    }
    stream = Stream.script(pieces, tools=TOOLS, **parsers_of(style), **mode, **stops)
    for step in stream.steps if chance.random() < 0.3 else ():
        step.alternatives = [[(step.logprobs[0], step.ids[0])]]
    share = chance.choice([1, 1, 0.4])
    cuts = [cut for cut in range(len(pieces)) if chance.random() < share]
    return Stream(stream.vocabulary, stream.options, (), regroup(stream.steps, cuts))


@pytest.mark.parametrize("style", WRITERS)
def test_a_run_gives_the_keepers_deltas(style):
    plain_steps = 0
    for seed in range(settings().max_examples * 4 // 5):
        chance = random.Random(seed)
        stream = random_stream(style, chance)
        resumed = chance.choice([0, 0, chance.randrange(len(stream.deltas()))])
        deltas, taken = with_plain_runs(stream, resumed)
        keeper = new_keeper(stream, resumed)
        assert deltas == [keeper.feed(step) for step in stream.steps[resumed : resumed + len(deltas)]], seed
        assert deltas[-1].finish
        plain_steps += sum(taken)
    assert plain_steps > 100


def test_a_resumed_call_is_reopened_after_a_token_with_no_bytes():
    pieces = ["<tool_call>", '{"name": "sh", "arguments": {"text": "ab', b"", "cd", '"}}', "</tool_call>"]
    deltas, _ = with_plain_runs(Stream.script(pieces, tools=TOOLS, **parsers_of("hermes")), resumed=2)
    assert deltas[1].events == [CallPart(0, "", "cd")]


@pytest.mark.parametrize("style", ["hermes", "qwen3_coder", "glm47", "kimi_k2", "gemma4"])
def test_most_of_a_file_in_a_call_takes_the_short_cut(style):
    output = write_turn(style, "", "", [("sh", {"text": "def f(x):\n    return x + one two three\n" * 20})])
    deltas, taken = with_plain_runs(Stream.script(output, tools=TOOLS, **parsers_of(style)))
    parts = [was_taken for delta, was_taken in zip(deltas, taken, strict=True) if delta.events]
    assert all(isinstance(event, CallPart) for delta in deltas for event in delta.events)
    assert sum(parts) > 0.75 * len(parts)


@pytest.mark.parametrize(
    "step",
    [Step([1]), Step([1], [-1.0, -2.0]), Step([1], [-1.0], [[(-1.0, 1)]]), Step([1], [-1.0], columns={"x": [1]})],
)
def test_a_step_with_other_columns_is_left_for_the_keeper_to_refuse(step):
    stream = Stream.script(["one", "one"])
    keeper = Keeper(stream.vocabulary, stream.options)
    keeper.feed(stream.steps[0])
    run = plain_run(keeper)
    assert run.take(step) is None and run.take(stream.steps[1])
