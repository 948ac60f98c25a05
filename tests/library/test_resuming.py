"""What a keeper delivers through its pause, and what another delivers after resuming there, is the unbroken output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.models import TOOLS
from support.writers import WRITERS, parsers_of, turn_of, write_turn
from tokenkeep import CallPart, Completion, Keeper, Step, TokenError
from tokenkeep.parsing import ends_in_call
from tokenkeep.steps import merge, regroup
from tokenkeep.testing import Stream

CALLS = [("run", {"cmd": "é 🍵\n<b>", "dry": True}), ("now", {})]


def keeper_for(stream):
    return Keeper(stream.vocabulary, stream.options, stream.prompt_ids)


def halves(stream, at):
    """The deltas through a pause after `at` tokens, and those after resuming there."""
    paused, resumed = keeper_for(stream), keeper_for(stream)
    first = [*map(paused.feed, stream.steps[:at]), paused.pause()]
    resumed.resume([token for delta in first for token in delta.ids])
    rest = []
    for step in stream.steps[at:]:
        rest.append(resumed.feed(step))
        if rest[-1].finish:
            break
    return first, rest


def meaning(deltas):
    parts = {}
    for event in (event for delta in deltas for event in delta.events):
        if isinstance(event, CallPart):
            parts[event.index] = parts.get(event.index, "") + (event.name or "") + event.arguments
        else:
            parts[event.kind] = parts.get(event.kind, "") + event.text
    return parts


def assert_adds_up(stream, at):
    whole, (first, rest) = stream.deltas(), halves(stream, at)
    assert meaning(first + rest) == meaning(whole)
    one, other, wanted = Completion.of(first), Completion.of(rest), Completion.of(whole)
    assert (other.ids, other.logprobs) == (wanted.ids[at:], wanted.logprobs[at:])
    assert one.ids == merge(stream.steps).ids[:at]
    for name in "reason", "spans", "stop", "warnings", "tokens", "reasoning_tokens":
        assert getattr(other.finish, name) == getattr(wanted.finish, name)
    spans = one.finish.spans
    assert [0, *(span.bytes[1] for span in spans)] == [
        *(span.bytes[0] for span in spans),
        len(stream.vocabulary.join(one.ids)),
    ]


@pytest.mark.parametrize("path", ["unified", "jail"])
@pytest.mark.parametrize("style", WRITERS)
def test_seams_all_through_each_familys_turn(style, path):
    text = write_turn(style, "hm\n🍵", "" if "bare" in style else "Ok <b>", CALLS)
    options = {"tools": TOOLS, "parser_path": path, "markers": "text", **parsers_of(style)}
    by_byte = Stream.script([bytes([byte]) for byte in text.encode()], **options)
    for stream in Stream.script(text, **options | {"markers": "token"}), by_byte:
        assert [call.name for call in Completion.of(stream.deltas()).calls] == ["run", "now"]
        for at in range(0, len(stream.steps), 1 + len(stream.steps) // 40):
            assert_adds_up(stream, at)


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "now"', "}", "a", "b\n", "\n", " ", "<", ""]


@given(
    pieces=st.lists(st.sampled_from([*PIECES, b"\xc3", b"\xa9", b"\xa9a\xc3"]), max_size=14),
    stop=st.lists(st.sampled_from(["\n", "ab", "é", "a\n\n"]), max_size=2),
    scope=st.sampled_from(["content", "all"]),
    path=st.sampled_from(["unified", "jail"]),
)
def test_every_seam_in_random_outputs(pieces, stop, scope, path):
    options = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes", "tools": TOOLS, "parser_path": path}
    stream = Stream.script(pieces, stop=stop, stop_scope=scope, **options)
    for at in range(len(stream.deltas())):
        assert_adds_up(stream, at)


def test_a_pause_says_that_it_withholds_text():
    first, _ = halves(Stream.script(["a", b"\xf0\x9f", b"\x8d\xb5"]), 2)
    paused = Completion.of(first)
    assert (paused.content, len(paused.ids), paused.finish.reason) == ("a", 2, "abort")
    assert [(span.kind, span.bytes) for span in paused.finish.spans] == [("content", (0, 1)), ("stop", (1, 3))]
    assert [warning.code for warning in paused.finish.warnings] == ["text_withheld"]


def test_a_pause_in_a_call_warns_and_the_rest_has_no_name():
    pieces = ['<tool_call>{"name": "run", "arguments": {"cmd": "l', 's"}}</tool_call>']
    stream = Stream.script(pieces, tool_call_parser="hermes", tools=TOOLS, markers="text")
    first, rest = map(Completion.of, halves(stream, 1))
    assert [warning.code for warning in first.finish.warnings] == ["truncated_call"]
    assert [(call.name, call.arguments) for call in first.calls + rest.calls] == [("run", '{"cmd": "l'), ("", 's"}')]


def test_weight_versions_count_from_the_start_of_the_output():
    stream = Stream.script("a b c d")
    keeper, ids = keeper_for(stream), merge(stream.steps).ids
    keeper.resume(ids[:2])
    steps = regroup([Step(ids[2:], finish="stop", weight_versions=[(0, "v2"), (1, "v2"), (2, "v3")])], [1])
    finish = Completion.of(map(keeper.feed, steps)).finish
    assert [(each.version, each.tokens) for each in finish.weight_versions] == [("v2", (2, 4)), ("v3", (4, 5))]
    assert finish.resumed_tokens == 2


def test_resuming_and_pausing_out_of_turn_are_errors():
    stream = Stream.script("a END b", stop=["END"])
    ids, keeper = merge(stream.steps).ids, keeper_for(stream)
    with pytest.raises(ValueError, match="stop string"):
        keeper_for(stream).resume(ids[:2])
    keeper.feed(Step(ids[:1]))
    with pytest.raises(ValueError, match="before its first token"):
        keeper.resume(ids[:1])
    keeper.pause()
    with pytest.raises(TokenError, match="after the finish"):
        keeper.pause()


@pytest.mark.parametrize("style", [style for style in WRITERS if "name last" not in style])
def test_a_prompt_that_ends_inside_a_call_is_known(style):
    def is_inside(prompt):
        stream = Stream.script("", prompt=prompt, tools=TOOLS, **parsers_of(style))
        return ends_in_call(stream.vocabulary, stream.options, stream.prompt_ids)

    start = turn_of(style)[2]
    text = start + write_turn(style, "" if "bare" in style else "hm", "", [("run", {"cmd": "pwd"})])
    assert is_inside(text[: text.index("pwd")])
    assert not is_inside(start + write_turn(style, "about <tool_call>", "Ok", []))
