"""Every format: what is written comes back, and junk does no harm."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.cost import lines_a_token
from support.writers import WRITERS, markers_for, parsers_of, split_at_random, write_turn
from tokenkeep import CallPart, Completion
from tokenkeep.families import TOOL_FORMATS
from tokenkeep.steps import regroup
from tokenkeep.testing import Stream

TYPES = {"text": "string", "count": "integer", "ratio": "number", "flag": "boolean", "map": "object", "list": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("f", "fs.read-file")]
NESTED = {"map": {"k": [1, {"v": " <a>"}, None, [True]], "item": ""}, "list": [{"b": "x", "item": 1.5}, "é"]}
EXAMPLES = settings(max_examples=settings().max_examples // 4)

text = st.text('ab <>/"\\{}[],:\n\t`é🍵1', max_size=10)
prose = text.map(lambda inner: f"x{inner}x")
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": text | st.sampled_from(["1", "null", "true", "{}"]),
        "count": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
        "map": st.dictionaries(text, text | st.none(), max_size=2),
        "list": st.lists(text | st.integers(), max_size=2),
    },
)
calls = st.lists(st.tuples(st.sampled_from(["f", "fs.read-file"]), arguments), max_size=3)
modes = st.fixed_dictionaries(
    {"parser_path": st.sampled_from(["unified", "jail"]), "markers": st.sampled_from(["token", "text"])}
)


def test_every_format_has_a_writer():
    assert {TOOL_FORMATS[style.partition(",")[0]] for style in WRITERS} == set(TOOL_FORMATS.values())


@pytest.mark.parametrize("style", WRITERS)
@EXAMPLES
@given(
    reasoning=st.just("") | prose,
    content=st.just("") | prose,
    calls=calls,
    mode=modes,
    chance=st.randoms(use_true_random=True),
)
def test_what_is_written_comes_back(style, reasoning, content, calls, mode, chance):
    content = "" if calls and style == "llama3, bare" else content
    assume(style != "pythonic, bare" or "```" not in content)  # what follows would be an example
    if style == "minimax-m3":  # a leaf has no type but the schema's, and a key is a tag's name
        calls = [(name, given | {key: NESTED[key] for key in given.keys() & NESTED}) for name, given in calls]
    pieces = split_at_random(write_turn(style, reasoning, content, calls), style, mode, chance)
    stream = Stream.script(pieces, tools=TOOLS, **parsers_of(style), **mode)
    steps = regroup(stream.steps, [cut for cut in range(len(pieces)) if chance.random() < 0.5])
    read = Completion.of(Stream(stream.vocabulary, stream.options, (), steps).deltas())
    assert (read.reasoning, read.content, read.finish.warnings) == (reasoning, content, [])
    assert [(call.name, json.loads(call.arguments)) for call in read.calls] == calls
    assert stream.vocabulary.join(read.ids) == b"".join(pieces) + b"<eos>"


@pytest.mark.parametrize("style", WRITERS)
@EXAMPLES
@given(
    data=st.data(), mode=modes, finish=st.sampled_from(["stop", "length"]), scope=st.sampled_from(["content", "all"])
)
def test_junk_raises_nothing_loses_no_byte_and_ignores_the_steps(style, data, mode, finish, scope):
    words = [
        b'"name"',
        b'"f"',
        b'"arguments"',
        b"f",
        b"text",
        b"analysis",
        b" to=f",
        b"\xf0\x9f",
        b"\\u",
        b"1",
        b"\n\n",
    ]
    junk = st.sampled_from([*markers_for(style), *words, *(bytes([byte]) for byte in b'{}[]":,\\ \n<>')])
    # Damage to a real turn reaches deeper than noise does.
    turn = write_turn(style, data.draw(st.sampled_from(["", "hm"])), "", [("f", {"text": "é", "count": 1}), ("f", {})])
    pieces = split_at_random(turn, style, mode, data.draw(st.randoms(use_true_random=True)))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(pieces)))
        pieces[start : start + data.draw(st.sampled_from([0, 1, 2, 8, 1000]))] = data.draw(st.lists(junk, max_size=4))
    stop = data.draw(st.lists(st.sampled_from(["\n", "}", "></", "f"]), max_size=1))
    stream = Stream.script(pieces, finish=finish, tools=TOOLS, stop=stop, stop_scope=scope, **parsers_of(style), **mode)
    read = stream.assert_laws()
    assert [span.index for span in read.finish.spans if span.kind == "tool_call"] == list(range(len(read.calls)))
    if mode["parser_path"] == "jail" or not read.finish.warnings:
        assert all(isinstance(json.loads(call.arguments), dict) for call in read.calls)


@pytest.mark.parametrize("style", WRITERS)
def test_a_call_cut_anywhere_is_whole_or_cannot_be_run(style):
    wanted = {"text": "a}b", "map": {"k": "v"}, "count": 12}
    stream = Stream.script(write_turn(style, "", "", [("f", wanted)]), tools=TOOLS, **parsers_of(style))
    pieces = [stream.vocabulary.join(step.ids) for step in stream.steps]
    for count in range(len(pieces)):
        read = Completion.of(Stream.script(pieces[:count], finish="length", tools=TOOLS, **parsers_of(style)).deltas())
        for call in read.calls:
            try:
                assert json.loads(call.arguments) == wanted
            except ValueError:
                assert [warning.code for warning in read.finish.warnings] == ["truncated_call"]
    assert len(read.calls) == 1


@pytest.mark.parametrize("style", [style for style in WRITERS if style not in ("hermes, name last", "hermes, quoted")])
def test_string_arguments_stream(style):
    output = write_turn(style, "", "", [("f", {"text": " word" * 30})])
    deltas = Stream.script(output, tools=TOOLS, **parsers_of(style)).deltas()
    assert sum(delta.events == [CallPart(0, None, " word")] and len(delta.ids) == 1 for delta in deltas) >= 29


@pytest.mark.parametrize("path", ["unified", "jail"])
@pytest.mark.parametrize("style", WRITERS)
def test_a_ten_times_longer_argument_takes_no_more_lines_of_code_for_each_token(style, path):
    """Counts work, not time. The benchmark times the same, which also covers the work done in C."""

    def cost(words):
        output = write_turn(style, "", "", [("f", {"text": ' say "hi"\n' * words})])
        return lines_a_token(Stream.script(output, tools=TOOLS, parser_path=path, **parsers_of(style)))

    assert cost(400) <= 1.05 * cost(40)
