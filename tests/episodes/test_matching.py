"""Which turn a request continues."""

import pytest

from support.engine import Script
from support.episodes import HELLO, ROUTES, Rollout, answering, body_of, calling, kept_of, last_prompt
from support.histories import TOOLS, call, result, say
from support.processes import serving

NEXT = say("user", "And now?")
every_dialect = pytest.mark.parametrize("dialect", ROUTES)


def continued(rollout):
    """The number of the latest earlier generation whose tokens begin the last prompt."""
    *earlier, (prompt, _) = rollout.generations
    found = [n for n, (before, ids) in enumerate(earlier) if prompt[: len(before + ids)] == before + ids]
    return max(found, default=None)


@every_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_a_careless_harness_gives_one_sample(rollout, dialect, stream):
    history = HELLO
    for output in calling("ls"), calling("pwd"), answering("Done 🍵 "):
        history = rollout.turn(history, output, dialect, stream=stream)
    rollout.turn([*history, NEXT], answering("Nothing."), dialect, stream=stream)
    assert rollout.shape() == [(4,)]


def test_the_prompt_is_the_turns_tokens_its_end_once_and_the_rest(rollout):
    rollout.turn(rollout.turn(HELLO, calling("ls")), answering("Done."))
    assert last_prompt(rollout).endswith(f"{calling('ls')}\n<|im_start|>tool\ndone<|im_end|>\n<|im_start|>assistant\n")


def test_dialects_can_take_turns(rollout):
    history = HELLO
    for dialect in ROUTES:
        history = rollout.turn(history, calling(dialect), dialect)
    assert rollout.shape() == [(3,)]


WRITTEN = ' Let me see. <tool_call>\n{"name":"run","arguments":{"b":1.0,"a":"\\u00e9"}}\n</tool_call><|im_end|>'


def repeating(text="Let me see.", arguments='{"a": "é", "b": 1}', name="run", **fields):
    return say("assistant", text, tool_calls=[call("theirs", arguments, name)], **fields)


@pytest.mark.parametrize(
    "messages",
    [
        [repeating()],
        [repeating("\n\nLet me see.\n")],
        [repeating(arguments={"b": 1.0, "a": "é"})],
        [repeating(reasoning_content="Other thoughts.")],
        [repeating("<think>\nhm\n</think>\n\nLet me see.")],
        [repeating([{"type": "text", "text": "Let me"}, {"type": "text", "text": " see."}], name="run")],
        [say("assistant", "Let me see."), repeating(None)],
    ],
)
def test_a_message_repeats_a_reply_however_it_is_spelled(rollout, messages):
    rollout.sample(HELLO, WRITTEN)
    rollout.sample([*HELLO, *messages, result("theirs", "done")], answering("Done."))
    assert rollout.shape() == [(2,)]


@pytest.mark.parametrize(
    "message",
    [
        repeating("Let me look."),
        repeating("Let  me see."),
        repeating(arguments='{"a": "é", "b": 1.5}'),
        repeating(arguments='{"a": "é", "b": "1"}'),
        repeating(arguments='{"a": "é", "b": true}'),
        repeating(arguments='{"a": "é"}'),
        repeating(name="wait"),
        say("assistant", "Let me see."),
    ],
)
def test_a_changed_reply_starts_a_branch(rollout, message):
    rollout.sample(HELLO, WRITTEN)
    rollout.sample([*HELLO, message, result("theirs", "done")], answering("Done."))
    assert rollout.shape() == [(1,), (1, "history_changed", 1)]


def test_an_edit_branches_from_the_deepest_turn_before_it(rollout):
    history = rollout.turn(rollout.turn(rollout.turn(HELLO, calling("a")), calling("b")), calling("c"))
    history[4] = history[4] | {"content": "cleared"}
    rollout.turn(history, answering("Done."))
    assert rollout.shape() == [(3,), (3, "history_changed", 4)]
    assert "cleared" in last_prompt(rollout) and continued(rollout) == 1


def test_results_that_swap_their_calls_are_an_edit(rollout):
    *asked, first, second = rollout.turn(HELLO, calling("a").removesuffix("<|im_end|>") + calling("b").split("\n\n")[1])
    reply = rollout.turn([*asked, first, second | {"content": "failed"}], answering("Done."))[-1]
    swapped = [result(second["tool_call_id"], "done"), result(first["tool_call_id"], "failed")]
    rollout.turn([*asked, *swapped, reply, NEXT], answering("Oh."))
    assert rollout.shape() == [(2,), (2, "history_changed", 2)]


def test_a_second_sample_shares_its_past_and_trains_only_its_own(rollout):
    history = rollout.turn(HELLO, calling("a"))
    first = rollout.turn(history, calling("b"))
    rollout.turn(history, calling("c"))
    rollout.turn(first, answering("Done."))
    assert rollout.shape() == [(3,), (2, "resampled", 3)]


def test_each_of_n_choices_is_a_turn(rollout):
    rollout.sample(HELLO, answering("Yes."), n=3)
    assert rollout.shape() == [(1,), (1, "resampled", 1), (1, "resampled", 1)]


def test_a_sub_agent_has_its_own_sample(rollout):
    main = rollout.turn(HELLO, calling("delegate"))
    rollout.turn(
        rollout.turn([say("user", "A part")], calling("a"), tools=TOOLS[:1]), answering("Ok."), tools=TOOLS[:1]
    )
    rollout.turn(main, answering("Done."))
    assert rollout.shape() == [(2,), (2, "tools_changed", 0)]


def test_other_tools_reach_the_prompt(rollout):
    rollout.turn(rollout.turn(HELLO, calling("a"), tools=TOOLS[:1]), answering("Done."))
    assert rollout.shape() == [(1,), (1, "tools_changed", 0)] and '"wait"' in last_prompt(rollout)


def test_a_message_that_we_did_not_sample_is_kept_and_not_trained(rollout):
    history = rollout.turn(HELLO, answering("Hi."))
    history = rollout.turn([*history, say("assistant", "Made up"), NEXT], answering("Yes."))
    rollout.turn([*history, NEXT], answering("No."))
    assert rollout.shape() == [(3,)] and "Made up" in last_prompt(rollout)


def test_the_ids_that_we_issued_decide_between_twins(rollout):
    first, _ = (rollout.turn(HELLO, calling("a").replace("need", word)) for word in ("need", "want"))
    rollout.turn(first, answering("Done."))
    assert continued(rollout) == 0


def test_the_ids_of_earlier_turns_decide_between_twins_without_calls(rollout):
    pasts = [rollout.turn(HELLO, calling("a").replace("need", word)) for word in ("need", "want")]
    first, _ = (rollout.turn(past, answering("Done.")) for past in pasts)
    rollout.turn([*first, NEXT], answering("Nothing."))
    assert continued(rollout) == 2


@pytest.mark.parametrize(("reasoning", "twin"), [("one", 0), ("two", 1), (None, 2), ("other", 2)])
def test_reasoning_and_then_recency_decide_between_twins(rollout, reasoning, twin):
    for thought in "one", "two", "three":
        rollout.sample(HELLO, answering("Hi.", thought))
    rollout.sample([*HELLO, say("assistant", "Hi.", reasoning=reasoning), NEXT], answering("Nothing."))
    assert continued(rollout) == twin


def test_without_keep_reasoning_it_branches_only_where_the_template_drops_some(rollout):
    rollout.put(keep_reasoning=False)
    history = rollout.turn(HELLO, "Hi.<|im_end|>")
    history = rollout.turn(rollout.turn([*history, NEXT], calling("a")), answering("Done."))
    history = rollout.turn([*history, say("user", "More")], calling("b"))
    assert "need it" not in last_prompt(rollout)
    rollout.turn(history, answering("Done."))
    assert rollout.shape() == [(3,), (3, "reasoning_dropped", 3)]


def test_a_variable_that_only_opens_the_next_turn_continues(rollout):
    history = rollout.turn(HELLO, answering("Hi."))
    rollout.turn([*history, NEXT], "No.<|im_end|>", enable_thinking=False)
    assert rollout.shape() == [(2,)] and last_prompt(rollout).endswith("<think>\n\n</think>\n\n")


PLAIN_TEMPLATE = """{{ mood }}
{%- for m in messages if not (forgets and m.role == "assistant") %}{{ m.role }}: {{ m.content }}
    {%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
    {{- end | default("<|im_end|>") }}
{%- endfor %}{{ "assistant:" ~ opener if add_generation_prompt }}"""


@pytest.fixture(scope="module")
def plain_text(engine, tmp_path_factory):
    (template := tmp_path_factory.mktemp("plain") / "template").write_text(PLAIN_TEMPLATE)
    flags = ["--episodes", template.with_name("store"), "--chat-template", template, "--tool-call-parser", "hermes"]
    with serving("--backend", engine.url, *flags) as server:
        yield server


def test_a_variable_that_changes_the_past_branches(plain_text, engine, tokens):
    rollout = Rollout(plain_text.http, engine, tokens)
    history = rollout.turn(HELLO, "Hi.<|im_end|>", tools=[], chat_template_kwargs={"mood": "calm"})
    rollout.turn([*history, NEXT], "No.<|im_end|>", tools=[], chat_template_kwargs={"mood": "glad"})
    assert rollout.shape() == [(1,), (1, "history_changed", 0)] and last_prompt(rollout).startswith("glad")


@pytest.mark.parametrize(
    ("end", "output", "following"),
    [
        ("\n", " Hi.<|im_end|>", "\nuser: And now?\n"),
        (" END\n", " Hi.<|im_end|>", " END\nuser: And now? END\n"),
        (" END\n", " Hi. END<|im_end|>", "\nuser: And now? END\n"),
        ("\n", calling("a"), "\ntool: done\nuser: And now?\n"),
    ],
)
def test_a_turn_that_the_template_ends_with_no_token_is_extended_too(
    plain_text, engine, tokens, end, output, following
):
    rollout, fields = Rollout(plain_text.http, engine, tokens), {"chat_template_kwargs": {"end": end}}
    rollout.turn([*rollout.turn(HELLO, output, **fields), NEXT], " No.<|im_end|>", **fields)
    assert rollout.shape() == [(2,)] and last_prompt(rollout).endswith(f"assistant:{output}{following}assistant:")


def test_a_later_marker_is_not_taken_for_the_end_of_a_plain_turn(plain_text, engine, tokens):
    rollout, fields = (
        Rollout(plain_text.http, engine, tokens),
        {"chat_template_kwargs": {"end": "\n", "opener": "<|box|>"}},
    )
    rollout.turn([*rollout.turn(HELLO, "Hi.<|im_end|>", **fields), say("user", "?")], "No.<|im_end|>", **fields)
    assert last_prompt(rollout).endswith("Hi.<|im_end|>\nuser: ?\nassistant:<|box|>")


def test_a_turn_that_the_template_leaves_out_is_not_extended(plain_text, engine, tokens):
    rollout, fields = Rollout(plain_text.http, engine, tokens), {"chat_template_kwargs": {"forgets": True}}
    rollout.turn([*rollout.turn(HELLO, " Hi.<|im_end|>", **fields), NEXT], " No.<|im_end|>", **fields)
    assert rollout.shape() == [(1,), (1, "history_changed", 1)]


def test_raw_reasoning_may_come_back_stripped(rollout):
    rollout.sample(HELLO, answering("Hi."), separate_reasoning=False)
    rollout.sample([*HELLO, say("assistant", "Hi."), NEXT], answering("No."), separate_reasoning=False)
    assert rollout.shape() == [(2,)]


def test_a_prefill_and_its_reply_come_back_as_one_message(rollout):
    rollout.sample([*HELLO, say("assistant", "It is")], " noon.<|im_end|>", "messages")
    rollout.sample([*HELLO, say("assistant", "It is noon."), NEXT], answering("No."), "messages")
    assert rollout.shape() == [(2,)]


def test_a_reply_that_the_limit_cut_goes_on_from_its_own_tokens(rollout):
    history = rollout.turn(HELLO, "<think>\nso\n</think>\n\nIt is", "messages", end="length")
    rollout.sample(history, " noon.<|im_end|>", "messages")
    (prompt, ids), (next_prompt, _) = rollout.generations
    assert next_prompt == prompt + ids
    rollout.sample([*HELLO, say("assistant", "It is noon."), NEXT], answering("No."), "messages")
    assert rollout.shape() == [(3,)]


@pytest.mark.parametrize(
    ("cut", "sent"),
    [
        ("<think>\nhm", "<think>\nhm\nTime is up.\n</think>\n\n"),
        ("<think>\nhm", "<think>\nhm Wait,"),
        ("Step one", "Step one\n\n"),
        ("<think>\nhm\n</think>\n\nIt is", "<think>\nA hint.\n</think>\n\nIt is"),
    ],
)
def test_what_a_harness_adds_to_a_cut_reply_reaches_the_prompt(rollout, cut, sent):
    rollout.sample(HELLO, cut, end="length")
    messages = [*HELLO, say("assistant", sent)]
    rollout.sample(messages, " more<|im_end|>", continue_final_message=True)
    outside = rollout.http.post(
        "/tokenize", json={"messages": messages, "tools": TOOLS, "continue_final_message": True}
    )
    assert rollout.generations[1][0] == outside.json()["tokens"] and len(rollout.samples()) == 2


def test_previous_response_id_decides_between_twins(rollout):
    first, _ = (rollout.sample(HELLO, answering(text), "responses").json() for text in ("a", "a "))
    rollout.sample([NEXT], answering("No."), "responses", previous_response_id=first["id"])
    assert continued(rollout) == 0


def test_a_call_that_was_cut_comes_back(rollout):
    message = rollout.sample(HELLO, calling("ls").partition('ls"')[0], end="length").json()["choices"][0]["message"]
    rollout.sample([*HELLO, message, result(message["tool_calls"][0]["id"], "Bad JSON.")], answering("Oh."))
    assert rollout.shape() == [(2,)]


def test_a_turn_that_a_stop_string_cut_comes_back(rollout, tokens):
    history = rollout.turn(HELLO, "one two END", stop=" END", end="hang")
    rollout.turn([*history, NEXT], answering("No."))
    assert rollout.shape() == [(2,)] and "one two END<|im_end|>" in last_prompt(rollout)


@pytest.mark.parametrize("key", ["input", "other"])
def test_a_custom_call_comes_back(rollout, engine, key):
    fields = {"input": HELLO, "tools": [{"type": "custom", "name": "run"}]}
    engine.play(script := Script(rollout.tokens(calling("ls").replace("cmd", key))))
    item = rollout.http.post(f"{rollout.url}/v1/responses", json=fields).json()["output"][-1]
    fields["input"] = [*HELLO, item, {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "done"}]
    rollout.http.post(f"{rollout.url}/v1/responses", json=fields).raise_for_status()
    rollout.generations = [(request["input_ids"], script.ids) for request in engine.requests]
    assert rollout.shape() == [(2,)]


@pytest.mark.parametrize("instructions", [None, "Be brief."])
def test_previous_response_id_continues_that_response(rollout, instructions):
    first = rollout.sample(HELLO, calling("a"), "responses", instructions=instructions)
    rollout.sample(HELLO, calling("a").replace("need", "want"), "responses", instructions=instructions)
    fields = {"previous_response_id": first.json()["id"], "instructions": instructions}
    second = rollout.sample(kept_of(first, "responses")[1:], answering("Done."), "responses", **fields).json()
    assert continued(rollout) == 0 and second["previous_response_id"] == first.json()["id"]
    rollout.sample([NEXT], answering("No."), "responses", **fields | {"previous_response_id": second["id"]})
    assert [turns for turns, *_ in rollout.shape()] == [3, 1]


def test_a_response_does_not_inherit_instructions(rollout):
    first = rollout.sample(HELLO, answering("Hi."), "responses", instructions="Be brief.").json()
    rollout.sample([NEXT], answering("No."), "responses", instructions="Be kind.", previous_response_id=first["id"])
    prompt = last_prompt(rollout)
    assert "Be kind." in prompt and "Be brief." not in prompt and "Hi." in prompt


def test_a_response_of_another_episode_is_not_found(rollout, keeping, engine, tokens):
    other = Rollout(keeping.http, engine, tokens).sample(HELLO, answering("Hi."), "responses").json()
    error = rollout.send([NEXT], "responses", previous_response_id=other["id"]).json()["error"]
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize(
    ("dialect", "route"), [("responses", "/v1/responses/input_tokens"), ("messages", "/v1/messages/count_tokens")]
)
def test_a_count_is_of_the_prompt_that_the_episode_would_make(rollout, dialect, route):
    history = [*rollout.turn(HELLO, answering("Hi.")), NEXT]
    count = rollout.http.post(rollout.url + route, json=body_of(dialect, history, TOOLS)).json()["input_tokens"]
    rollout.sample(history, answering("No."), dialect)
    assert count == len(rollout.generations[-1][0])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_ids": [1]}, "input_ids"),
        ({"resume_token_ids": [1]}, "resume_token_ids"),
        ({"required_prefix_token_ids": [1]}, "required_prefix_token_ids"),
        (
            {"messages": [*HELLO, say("assistant", "Hi", prompt_token_ids=[1], generation_token_ids=[2]), NEXT]},
            "messages[1]",
        ),
    ],
)
def test_a_clients_own_tokens_are_refused(rollout, fields, param):
    response = rollout.http.post(f"{rollout.url}/v1/chat/completions", json={"messages": HELLO} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
