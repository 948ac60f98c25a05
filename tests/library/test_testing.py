"""`assert_laws` must be able to fail, and say where."""

import pytest

from tokenkeep import Keeper
from tokenkeep.ledger import Ledger
from tokenkeep.testing import Stream


def drop_the_eos(step, delta):
    if delta.finish:
        del delta.ids[-1], delta.logprobs[-1]


def swap_two_logprobs(step, delta):
    delta.logprobs[1:3] = delta.logprobs[2:0:-1]


def shout(step, delta):
    for event in delta.events:
        event.text = event.text.upper()


def warn_on_long_steps(step, delta):
    if delta.finish and len(step.ids) > 1:
        delta.finish.warnings.append("late")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (drop_the_eos, r"law 1 \(complete\) is broken at token 3 b'<eos>'"),
        (swap_two_logprobs, r"law 1 \(complete\) is broken at token 1 b' two'.*steps of \[4\]"),
        (shout, r"law 2 \(exact\) is broken at token 0 b'one'"),
        (warn_on_long_steps, r"law 3 \(chunk-blind\).*warnings"),
    ],
)
def test_a_faulty_keeper_is_caught(monkeypatch, fault, message):
    feed = Keeper.feed
    monkeypatch.setattr(Keeper, "feed", lambda keeper, step: (delta := feed(keeper, step), fault(step, delta))[0])
    with pytest.raises(AssertionError, match=message):
        Stream.script("one two three").assert_laws()


def test_a_keeper_that_takes_too_few_logprobs_is_caught(monkeypatch):
    monkeypatch.setattr(Ledger, "_check", lambda *_: None)
    with pytest.raises(AssertionError, match=r"law 5 \(loud\).*too few logprobs"):
        Stream.script("one two").assert_laws()


def test_a_keeper_that_goes_on_after_a_failure_is_caught(monkeypatch):
    feed = Keeper.feed

    def forgetful(keeper, step):
        keeper._failure = None
        return feed(keeper, step)

    monkeypatch.setattr(Keeper, "feed", forgetful)
    with pytest.raises(AssertionError, match=r"law 5 \(loud\).*went on after a failure"):
        Stream.script("one two").assert_laws()


def test_tokens_that_lag_behind_their_text_are_caught():
    class Lagging(Stream):
        def deltas(self):
            first, *rest = deltas = super().deltas()
            if rest:
                rest[0].ids[:0], rest[0].logprobs[:0], first.ids, first.logprobs = first.ids, first.logprobs, [], []
            return deltas

    with pytest.raises(AssertionError, match=r"law 4 \(in step\) is broken at token 0"):
        Lagging.script("one two").assert_laws()


def test_a_short_stream_is_tried_in_every_grouping():
    sizes = {tuple(len(step.ids) for step in other.steps) for other in Stream.script("a b c").groupings()}
    assert len(sizes) == 8 and all(sum(grouping) == 4 for grouping in sizes)
