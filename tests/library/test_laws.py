"""The five laws over random tokens, steps, stops and endings."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import reference
from support.models import TOOLS
from tokenkeep import Completion, Keeper, Options, Step, TokenError, Vocabulary
from tokenkeep.ledger import Ledger
from tokenkeep.steps import regroup
from tokenkeep.testing import Stream

EOS, HIDDEN, OPEN, CLOSE, CALL_OPEN, CALL_CLOSE = range(6)
MARKERS = [b"<eos>", b"<|box|>", b"<think>", b"</think>", b"<tool_call>", b"</tool_call>"]
BODY = [b'\n{"name": "no', b'w", "arguments": {"a": "ab', b'\\n"}}\n']
TEXT = [
    b"a",
    b"b",
    b"ab",
    b"ba\n",
    b" ",
    b"\n",
    b"\n\n",
    b"<",
    b"think>",
    b"</",
    b"\xc3",
    b"\xa9",
    b"\xc3\xa9a",
    b"\xff",
    b"",
]
PIECES = MARKERS + BODY + TEXT
VOCABULARY = Vocabulary(dict(enumerate(PIECES)), added=range(6), special=[EOS, HIDDEN], eos=[EOS])
CALL = [CALL_OPEN, 6, 7, 8, CALL_CLOSE]
STAND_INS = {
    HIDDEN: reference.HIDDEN,
    OPEN: reference.OPEN,
    CLOSE: reference.CLOSE,
    **dict.fromkeys(CALL, reference.CALL),
}

prose = st.lists(st.sampled_from([*range(9, len(PIECES)), *range(9, 16), HIDDEN, OPEN, CLOSE]), max_size=8)
stops = st.lists(
    st.sampled_from(["a", "ab", "bab", "aa", "\n", "\n\n", "a\n", "é", "éa", "<", "k>", "b ", "x|>a"]), max_size=3
)


@st.composite
def outputs(draw):
    scope = draw(st.sampled_from(["content", "all"]))
    ids = draw(st.sampled_from([[], [OPEN]])) + draw(prose)
    if scope == "content" and draw(st.booleans()):
        # An opener here would begin a second block, and the reference knows no calls in reasoning.
        ids += [CLOSE, *(token for token in draw(prose) if token != OPEN), *CALL, *draw(prose)]
        ids += draw(st.sampled_from([[], [PIECES.index(b" "), *CALL]]))
    return scope, ids


@settings(max_examples=max(600, settings().max_examples))
@given(
    output=outputs(),
    stop=stops,
    finish=st.sampled_from(["stop", "length", "abort"]),
    opened=st.booleans(),
    include=st.booleans(),
    path=st.sampled_from(["unified", "jail"]),
)
def test_every_grouping_reads_as_the_whole_text_does(output, stop, finish, opened, include, path):
    scope, ids = output
    ids = ids + [EOS] * (finish == "stop")
    logprobs = [-position / 8 for position in range(len(ids))]
    options = Options(
        reasoning_parser="qwen3",
        tool_call_parser="hermes",
        tools=TOOLS,
        parser_path=path,
        stop=stop,
        stop_scope=scope,
        include_stop_str_in_output=include,
    )
    step = Step(ids, logprobs, [[(logprob, token)] for logprob, token in zip(logprobs, ids, strict=True)], finish)
    step.columns = {"position": range(len(ids))}
    read = Stream(VOCABULARY, options, [OPEN] * opened, regroup([step], range(len(ids)))).assert_laws()

    wanted = reference.read(
        [PIECES[token] for token in ids],
        [STAND_INS.get(token) for token in ids],
        ends_on_eos=finish == "stop",
        opened=opened,
        stops=stop,
        scope=scope,
        include=include,
    )
    assert (read.ids, read.logprobs) == (ids[: wanted["kept"]], logprobs[: wanted["kept"]])
    assert read.columns.get("position", []) == list(range(wanted["kept"]))
    assert [(span.kind, *span.bytes) for span in read.finish.spans] == wanted["spans"]
    assert (read.content, read.reasoning) == (wanted["content"], wanted["reasoning"])
    if wanted["stop"]:
        assert (read.finish.matched, read.finish.stop.token, read.finish.stop.byte) == wanted["stop"]
    ended = "tool_calls" if read.calls else "stop"
    assert read.finish.reason == (ended if wanted["stop"] or finish == "stop" else finish)


@given(ids=st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=30), data=st.data())
def test_the_bisect_agrees_with_a_linear_search(ids, data):
    ids = [*ids, 9]
    ledger = Ledger(VOCABULARY)
    ledger.append(Step(ids))
    end = data.draw(st.integers(1, len(ledger.raw)))
    kept = next(count for count in range(len(ids) + 1) if len(VOCABULARY.join(ids[:count])) >= end)
    assert ledger.token_at(end - 1) == kept - 1
    assert ledger.keep_through(end) == len(ids) - kept
    assert ledger.release(len(ledger.raw), []).ids == ids[:kept]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Step([9, 10], [-1.0])], "2 IDs, 1 logprobs"),
        ([Step([9], [-1.0]), Step([10])], "1 IDs, 0 logprobs"),
        ([Step([9]), Step([10], [-1.0])], "1 IDs, 1 logprobs"),
        ([Step([9], [-1.0], [[(-1.0, 9)]]), Step([10], [-1.0])], "0 lists of alternatives"),
        ([Step([9], columns={"rank": [1]}), Step([10])], "1 IDs, 0 rank"),
        ([Step([], [-1.0])], "0 IDs, 1 logprobs"),
        ([Step([9], columns={"logprobs": [-1.0]})], "a field of its own"),
        ([Step([9]), Step([], finish="stop")], "must hold the token"),
        ([Step([9])], "without a finish"),
    ],
)
def test_what_cannot_be_kept_whole_raises(steps, message):
    with pytest.raises(TokenError, match=message):
        Completion.of(map(Keeper(VOCABULARY).feed, steps))


def test_a_keeper_stays_failed_after_a_bad_step():
    keeper = Keeper(VOCABULARY)
    keeper.feed(Step([9], [-1.0]))
    with pytest.raises(TokenError, match="0 logprobs"):
        keeper.feed(Step([10]))
    with pytest.raises(TokenError, match=r"after a failure.*0 logprobs"):
        keeper.feed(Step([EOS], [-1.0], finish="stop"))


def test_a_keeper_stays_failed_after_an_exception_in_its_parser(monkeypatch):
    keeper = Keeper(VOCABULARY)
    with monkeypatch.context() as patch:
        patch.setattr("tokenkeep.parsing.pen.Pen.say", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            keeper.feed(Step([9]))
    with pytest.raises(TokenError, match="ZeroDivisionError"):
        keeper.feed(Step([EOS], finish="stop"))


def test_a_sibling_of_a_failed_keeper_is_sound():
    keeper = Keeper(VOCABULARY)
    with pytest.raises(TokenError):
        keeper.feed(Step([9, 9], [-1.0]))
    assert keeper.sibling().feed(Step([9])).ids == [9]


@pytest.mark.parametrize("size", [1, 3])
def test_arrays_give_pythons_own_numbers(size):
    ids, logprobs = np.array([9, 10, EOS]), np.array([-0.5, 0.0, -1.5], dtype=np.float32)
    steps = [Step(ids[start : start + size], logprobs[start : start + size]) for start in range(0, 3, size)]
    steps[-1].finish = "stop"
    read = Stream(VOCABULARY, Options(), np.array([9]), steps).assert_laws()
    assert (read.ids, read.logprobs, read.finish.matched) == ([9, 10, EOS], [-0.5, 0.0, -1.5], EOS)
    assert {type(number) for number in [*read.ids, *read.logprobs, read.finish.matched]} == {int, float}


def test_a_column_of_arrays_is_cut_at_a_stop():
    experts = np.arange(12).reshape(3, 2, 2)
    step = Step([9, 10, 9], finish="length", columns={"experts": experts})
    read = Stream(VOCABULARY, Options(stop=["b"]), [], [step]).assert_laws()
    assert np.array_equal(read.columns["experts"], experts[:2])


def test_a_caller_may_use_its_lists_again():
    keeper, ids = Keeper(VOCABULARY), [PIECES.index(b"\xc3")]
    keeper.feed(Step(ids))
    ids[0] = PIECES.index(b"\xa9")
    assert VOCABULARY.join(keeper.feed(Step(ids)).ids) == "é".encode()


def test_nothing_follows_the_finish():
    keeper = Keeper(VOCABULARY)
    keeper.feed(Step([EOS], finish="stop"))
    with pytest.raises(TokenError, match="after the finish"):
        keeper.feed(Step([9]))


def test_siblings_share_the_prompts_reading_and_nothing_else():
    first = Keeper(VOCABULARY, Options(reasoning_parser="qwen3"), [OPEN])
    first.feed(Step([9, CLOSE, 9]))
    read = Completion.of([first.sibling().feed(Step([10], finish="length"))])
    assert (read.reasoning, read.content, read.ids) == ("b", "", [10])
    assert first.feed(Step([10])).events[0].kind == "content"


def test_weight_versions_cover_the_kept_tokens():
    steps = [Step([9, 9], weight_versions=[(0, "v1")]), Step([10, 13, 9], weight_versions=[(2, "v2"), (4, "v3")])]
    finish = Completion.of(map(Keeper(VOCABULARY, Options(stop=[" "])).feed, steps)).finish
    assert [(each.version, each.tokens) for each in finish.weight_versions] == [("v1", (0, 2)), ("v2", (2, 4))]
    assert finish.stop.discarded_tokens == 1
