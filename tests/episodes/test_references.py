"""`item_reference`, which stands for an item of an earlier response."""

import pytest

from support.engine import Script
from support.episodes import HELLO, Rollout, answering, calling
from support.frontend import in_this_process
from support.histories import say
from support.processes import events_of

CALL = calling("ls").partition("\n\n")[2].removesuffix("<|im_end|>")
MIXED = f"<think>\nthé 🍵\n</think>\n\nFirst é.\n{CALL}\nThen this.\n{CALL}<|im_end|>"


def respond(rollout, items, output, **fields):
    response = rollout.sample([], output, "responses", input=items, **fields)
    return (events_of(response.text)[-1]["response"] if fields.get("stream") else response.json())["output"]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def results(output):
    calls = [item["call_id"] for item in output if "call_id" in item]
    return [{"type": "function_call_output", "call_id": call_id, "output": "done"} for call_id in calls]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "kinds", [("reasoning", "message"), ("function_call",), ("reasoning", "message", "function_call")]
)
def test_references_continue_a_turn(rollout, stream, kinds):
    items = HELLO
    for written in MIXED, calling("pwd"), answering("Done."):
        output = respond(rollout, items, written, stream=stream)
        items = [*items, *(reference(item) if item["type"] in kinds else item for item in output), *results(output)]
    respond(rollout, [*items, say("user", "More")], answering("No."))
    assert rollout.warnings() == [[]] * 4 and rollout.shape() == [(4,)]


def test_each_is_its_own_item_also_in_a_branch_on_another_worker(engine, tokens, own_store):
    with in_this_process(engine, own_store) as (http, _):
        rollout = Rollout(http, engine, tokens)
        output = respond(rollout, HELLO, MIXED)
    assert [item["type"][0] for item in output] == list("rmfmf")
    with in_this_process(engine, own_store) as (rollout.http, _):
        for chosen in output, output[:2], output[3:]:
            for spelled in chosen, map(reference, chosen), [{"id": item["id"]} for item in chosen]:
                respond(rollout, [say("user", "Edited"), *spelled, *results(chosen)], answering("Done."))
            whole, by_reference, by_id = (prompt for prompt, _ in rollout.generations[-3:])
            assert whole == by_reference == by_id


def test_a_custom_call_and_a_count_take_references(rollout, engine):
    fields = {"tools": [{"type": "custom", "name": "run"}]}
    engine.play(Script(rollout.tokens(calling("ls"))))
    output = rollout.http.post(f"{rollout.url}/v1/responses", json={"input": HELLO, **fields}).json()["output"]
    result = {"type": "custom_tool_call_output", "call_id": output[-1]["call_id"], "output": "done"}
    fields["input"] = [*HELLO, *map(reference, output), result]
    count = rollout.http.post(f"{rollout.url}/v1/responses/input_tokens", json=fields).json()["input_tokens"]
    rollout.http.post(f"{rollout.url}/v1/responses", json=fields).raise_for_status()
    (sample,) = rollout.http.get(rollout.url).json()["samples"]
    assert sample["turns"][1]["tokens"][0] == count and sample["turns"][1]["warnings"] == []


def test_an_item_is_referred_to_only_once(rollout):
    """Or a short body could make a history of any length."""
    item = reference(respond(rollout, HELLO, answering("Hi."))[1])
    response = rollout.send([], "responses", input=[*HELLO, item, *HELLO, item, *HELLO])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "input[3].id")


def test_an_id_that_this_episode_does_not_have_is_named(rollout):
    other = respond(Rollout(rollout.http, rollout.engine, rollout.tokens), HELLO, answering("Hi."))[1]["id"]
    own = respond(rollout, HELLO, answering("Hi."))[1]["id"]
    for unknown in other, "msg_1", own[:-1] + "7", own.replace("msg", "rs"):
        response = rollout.send([], "responses", input=[*HELLO, reference({"id": unknown}), *HELLO])
        assert (response.status_code, response.json()["error"]["param"]) == (400, "input[1].id")
    outside = rollout.http.post("/v1/responses", json={"input": [*HELLO, reference({"id": own}), *HELLO]})
    assert outside.status_code == 400 and "only an episode" in outside.json()["error"]["message"]
