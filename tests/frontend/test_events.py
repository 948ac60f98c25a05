"""SGLang's events, in both modes and with its oddities."""

import json
from itertools import pairwise, zip_longest
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from support.engine import Script, event, logprob
from support.extras import ALL_EXTRAS
from tokenkeep.recording import StoredStep
from tokenkeep.steps import merge
from tokenkeep_frontend.engines.base import Fetch, Job, Prompt
from tokenkeep_frontend.engines.columns.sampling_mask import SamplingMask
from tokenkeep_frontend.engines.columns.token_scores import TokenScores
from tokenkeep_frontend.engines.sglang import wire
from tokenkeep_frontend.engines.sglang.events import EventReader
from tokenkeep_frontend.errors import ApiError

REQUEST = {"rid": "ours", "input_ids": [1, 2], "return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": -1}
ABORT = {"type": "abort", "status_code": None}


def reader(*, logprobs=True):
    return EventReader(Job(prompt=Prompt([1, 2]), fetch=Fetch(logprobs=logprobs, alternatives=int(logprobs))), "ours")


def sse(events):
    return (
        "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in events).encode() + b"data: [DONE]\n\n"
    )


def events_for(ids, step=1, *, cumulative=False):
    ends = [*range(step, len(ids), step), len(ids)]
    starts = [0] * len(ends) if cumulative else [0, *ends]
    return [event(REQUEST, Script(ids), start, end, end == len(ids)) for start, end in zip(starts, ends, strict=False)]


@given(
    ids=st.lists(st.integers(0, 2), min_size=1, max_size=9),
    step=st.integers(1, 4),
    cumulative=st.booleans(),
    read=st.integers(1, 900),
    alternatives=st.integers(0, 1),
)
def test_modes_and_reads_of_any_size_give_the_same_tokens(ids, step, cumulative, read, alternatives):
    data = sse(events_for(ids, step, cumulative=cumulative))
    events = EventReader(Job(prompt=Prompt([1, 2]), fetch=Fetch(logprobs=True, alternatives=alternatives)), "ours")
    whole = merge([each for start in range(0, len(data), read) for each in events.feed(data[start : start + read])])
    assert (whole.ids, whole.finish, whole.weight_versions) == (ids, "stop", [(0, "v1")])
    assert whole.logprobs == [logprob(position, token) for position, token in enumerate(ids)]


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize("seen", range(6))
def test_the_abort_of_a_queued_request_repeats_an_id_and_every_logprob(seen, logprobs):
    ids = [11, 12, 13, 14, 15]
    script = Script(ids, "abort")
    unsent, repeat = event(REQUEST, script, seen, 5, True), event(REQUEST, script, 0, 5, True)
    unsent["output_ids"].append(15)
    for key in "output_token_logprobs", "output_top_logprobs":
        unsent["meta_info"][key] += repeat["meta_info"][key]
    whole = merge(
        list(
            reader(logprobs=logprobs).feed(
                sse([*(event(REQUEST, script, n, n + 1, False) for n in range(seen)), unsent])
            )
        )
    )
    assert (whole.ids, whole.finish) == (ids, "abort")
    assert whole.logprobs == [logprob(position, token) for position, token in enumerate(ids) if logprobs]


def skip(events):
    del events[1]


def contradict(events):
    events[2]["output_ids"][0] = 99


def changing(**fields):
    return lambda events: events[2]["meta_info"].update(fields)


@pytest.mark.parametrize(
    ("cumulative", "damage", "status", "message"),
    [
        (False, skip, 502, "skipped"),
        (True, contradict, 502, "contradicted"),
        (False, contradict, 502, "logprob of token 13 for token 99"),
        (False, changing(output_token_logprobs=[]), 502, "0 logprobs"),
        (False, changing(output_top_logprobs=None), 502, "omitted top logprobs"),
        (False, changing(id="theirs"), 502, "another request"),
        (False, changing(completion_tokens=None), 502, "cannot be read"),
        (False, changing(finish_reason={"type": "stop", "matched": "NaN happened"}), 502, "NaN happened"),
        (False, changing(finish_reason={**ABORT, "status_code": 400, "message": "bad grammar"}), 400, "bad grammar"),
        (False, changing(finish_reason={**ABORT, "status_code": 503}), 503, "unavailable"),
    ],
)
def test_a_fault_is_raised_after_the_tokens_before_it(cumulative, damage, status, message):
    events = events_for([11, 12, 13], cumulative=cumulative)
    damage(events)
    steps = reader().feed(sse(events))
    assert next(steps).ids[0] == 11
    with pytest.raises(ApiError, match=message) as caught:
        next(steps)
    assert caught.value.status == status


def read_as_the_relay_does(events, *, logprobs=True, together=1):
    """The tokens, with their logprobs, and how many took a short cut. Events come so many `together`, but for two."""
    source, scores, short = EventReader(Job(prompt=Prompt([1, 2]), fetch=Fetch(logprobs=logprobs)), "ours"), [], 0
    for start, end in pairwise([0, 1, *range(2, len(events), together), len(events)]):
        data = "".join(f"data: {json.dumps(each)}\n\n" for each in events[start:end]).encode()
        if scored := source.read_token(data):
            scores.append(scored[1::-1])
            short += 1
        elif plain := source.read_plain(data):
            scores += zip_longest(plain.ids, plain.logprobs)
            short += len(plain.ids)
        else:
            scores += (pair for step in source.feed(data) for pair in zip_longest(step.ids, step.logprobs))
    return scores, short


@pytest.mark.parametrize("together", [1, 3])
@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize(("cumulative", "short"), [(False, 3), (True, 0)])
def test_the_usual_event_takes_a_short_cut(together, logprobs, cumulative, short):
    ids = [11, 12, 13, 14, 15, 16]
    wanted = [(token, logprob(position, token) if logprobs else None) for position, token in enumerate(ids)]
    events = events_for(ids, cumulative=cumulative)
    assert read_as_the_relay_does(events, logprobs=logprobs, together=together) == (wanted, short)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("size", [40, 1 << 20])
def test_what_a_cumulative_engine_repeats_is_not_decoded_again(separators, size):
    ids = list(range(11, 61))
    events = [each | {"text": '"output_ids":[1]'} for each in events_for(ids, cumulative=True)]
    data = "".join(f"data: {json.dumps(each, separators=separators)}\n\n" for each in events).encode()
    source = reader()
    with patch.object(wire, "decode_event", wraps=wire.decode_event) as decode:
        read = merge([step for at in range(0, len(data), size) for step in source.feed(data[at : at + size])])
    assert (read.ids, read.logprobs) == (ids, [logprob(*pair) for pair in enumerate(ids)])
    assert decode.call_count == 4


@pytest.mark.parametrize("position", [0, 5])
def test_a_cumulative_engine_that_changes_an_earlier_token_is_at_fault(position):
    events = events_for(list(range(11, 21)), cumulative=True)
    events[6]["output_ids"][position] *= 10
    with pytest.raises(ApiError, match="contradicted"):
        list(reader().feed(sse(events)))


@pytest.mark.parametrize(("together", "damaged"), [(1, 2), (2, 2), (2, 3)])
@pytest.mark.parametrize(
    "fields",
    [
        {"id": "theirs"},
        {"completion_tokens": 9},
        {"output_token_logprobs": [[-1.0, 99, None]]},
        {"output_token_logprobs": None},
        {"output_token_logprobs": []},
    ],
)
def test_the_short_cut_lets_no_fault_through(together, damaged, fields):
    events = events_for([11, 12, 13, 14, 15])
    events[damaged]["meta_info"] |= fields
    with pytest.raises(ApiError):
        read_as_the_relay_does(events[:4], together=together)


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize("last", [5, 6])
def test_usual_events_that_came_together_are_one_step(logprobs, last):
    ids = [11, 12, 13, 14, 15, 16]
    events = [f"data: {json.dumps(each)}\n\n".encode() for each in events_for(ids)]
    source = EventReader(Job(prompt=Prompt([1, 2]), fetch=Fetch(logprobs=logprobs)), "ours")
    list(source.feed(b"".join(events[:2])))
    (step,) = source.feed(b"".join(events[2:last]))
    wanted = [logprob(position, ids[position]) for position in range(2, last) if logprobs]
    assert (step.ids, step.logprobs, step.finish) == (ids[2:last], wanted, "stop" if last == 6 else None)


def test_a_prompt_that_the_engine_cut_is_an_error():
    (only,) = events_for([11])
    only["meta_info"]["prompt_tokens"] = 1
    with pytest.raises(ApiError, match="context length"):
        reader().read(json.dumps(only).encode())


def test_a_logprob_that_is_not_finite():
    (only,) = events_for([11])
    only["meta_info"]["output_token_logprobs"][0][0] = only["meta_info"]["output_top_logprobs"][0][0][0] = None
    step = reader().read(json.dumps(only).encode())
    assert (step.logprobs, [list(row) for row in step.alternatives]) == ([-9999.0], [[(-9999.0, 11)]])


def large_event(count, separators, mask="support"):
    """With every column, the scores of a prompt, and a text that imitates a key."""
    prompt = list(range(count))
    request = REQUEST | {"input_ids": prompt, "top_logprobs_num": 20, "logprob_start_len": 0}
    request |= ALL_EXTRAS | {"sampling_logprobs_mode": mask, "routed_experts_start_len": 0}
    whole = event(request, Script(list(range(count, 0, -1))), 0, count, True)
    whole["text"] = '"output_top_logprobs": [[[0, 1, null]]]'
    scores = {"prompt_scores": True, "prompt_alternatives": 20}
    columns = SamplingMask(mask), TokenScores((9, 7))
    fetch = Fetch(logprobs=True, alternatives=20, columns=columns, experts_start=0, **scores)
    job = Job(prompt=Prompt(prompt), fetch=fetch, experts_shape=(2, 2))
    return job, json.dumps(whole, separators=separators).encode()


def plain(step):
    return StoredStep.of(replace(step, meta=step.meta | {"routed_experts": step.meta["routed_experts"].rows.tolist()}))


@settings(max_examples=40)
@given(read=st.integers(1, 3000), separators=st.sampled_from([(",", ":"), (", ", ": ")]), streamed=st.booleans())
@pytest.mark.parametrize("mask", ["selected", "support"])
def test_a_large_event_reads_the_same_in_pieces(read, separators, streamed, mask):
    job, payload = large_event(4, separators, mask)
    data = b"data: %s\n\n" % payload if streamed else payload
    pieces, events = [data[start : start + read] for start in range(0, len(data), read)], EventReader(job)
    with patch("tokenkeep_frontend.engines.sglang.buffer._LARGE", 0):
        if streamed:
            (step,) = (each for piece in pieces for each in events.feed(piece))
        else:
            list(map(events.add, pieces))
            step = events.read_added()
    assert plain(step) == plain(EventReader(job).read(payload))


def test_a_large_event_is_never_held_whole():
    job, payload = large_event(600, (",", ":"))
    events = EventReader(job)
    for start in range(0, len(payload), 1 << 15):
        events.add(payload[start : start + (1 << 15)])
    outline, _ = events.unfinished_event.take()
    assert len(outline) < len(payload) / 100
    assert plain(events.read_added()) == plain(EventReader(job).read(payload))


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b",300,", b",x,")])
def test_a_damaged_large_event_is_an_error(damage):
    job, payload = large_event(600, (",", ":"))
    events = EventReader(job)
    with pytest.raises(ApiError, match="cannot be read"):  # noqa: PT012
        events.add(damage(payload))
        events.read_added()
