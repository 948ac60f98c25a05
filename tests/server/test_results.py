"""What harnesses put in a tool's result beside text, and calls that they did not allow."""

import json

import pytest

from support import models
from support.engine import Script
from support.episodes import ROUTES, Rollout, answering, body_of
from support.frontend import in_this_process, load
from support.histories import TOOLS, call, calling, result, say
from support.processes import HELLO, events_of, warnings_in
from support.vision import picture

PNG = picture(16)
PDF = "data:application/pdf;base64,JVBERg=="
MEDIA = {
    "chat": [
        {"type": "image_url", "image_url": {"url": PNG}},
        {"type": "image_url", "image_url": {"url": PNG, "detail": "low"}},
        {"type": "file", "file": {"file_data": PDF}},
    ],
    "responses": [
        {"type": "input_image", "image_url": PNG},
        {"type": "input_image", "image_url": "https://example.invalid/a.png"},
        {"type": "input_file", "file_data": PDF},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "data": PNG.partition(",")[2]}},
        {"type": "image", "source": {"type": "base64", "data": "Qk0="}},
        {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}},
    ],
}
CALL = '<tool_call>\n{"name": "NAME", "arguments": {"cmd": "ls"}}\n</tool_call><|im_end|>'
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}
PLAIN = {"name": "plain", "input_schema": SCHEMA}


@pytest.fixture(scope="module")
def running(engine, tmp_path_factory):
    with in_this_process(engine, tmp_path_factory.mktemp("store") / "episodes.db") as running:
        yield running


@pytest.fixture
def rollout(running, engine, tokens):
    return Rollout(running[0], engine, tokens)


@pytest.fixture
def prompt(running, engine):
    return lambda: running[1].decode(engine.requests[0]["input_ids"])


def with_result(dialect, history, parts):
    """The body of a history that ends in a result, with these parts for that."""
    body = body_of(dialect, history, TOOLS) | {"max_tokens": 200}
    if dialect == "responses":
        body["input"][-1]["output"] = parts
    elif dialect == "messages":
        body["messages"][-1]["content"][-1]["content"] = parts
    else:
        body["messages"] = [*history[:-1], history[-1] | {"content": parts}]
    return body


def warnings_of(response):
    assert response.status_code == 200, response.text
    return warnings_in(response.json().get("choices", [response.json()])[0])


@pytest.mark.parametrize("dialect", MEDIA)
@pytest.mark.parametrize("chosen", [[0], [1], [2], [0, 2]])
def test_a_text_model_gets_a_note_for_what_it_cannot_see_in_a_result(rollout, engine, tokens, prompt, dialect, chosen):
    parts = [{"type": "text", "text": "chart"}, *(MEDIA[dialect][index] for index in chosen)]
    body = with_result(dialect, [*HELLO, calling(call("a", "{}")), result("a", "")], parts)
    engine.play(Script(tokens("one<|im_end|>")))
    assert warnings_of(rollout.http.post(ROUTES[dialect], json=body)) == ["image_not_shown"]
    assert prompt().partition("chart")[2].count("cannot be shown") == len(chosen)
    counting = {"chat": "/tokenize", "responses": "/v1/responses/input_tokens", "messages": "/v1/messages/count_tokens"}
    counted = rollout.http.post(counting[dialect], json=body)
    assert warnings_of(counted) == ["image_not_shown"]
    assert len(engine.requests[0]["input_ids"]) == counted.json().get("count", counted.json().get("input_tokens"))


@pytest.mark.parametrize("dialect", MEDIA)
@pytest.mark.parametrize("index", [0, 1, 2])
def test_an_episode_goes_on_past_a_note(rollout, engine, tokens, dialect, index):
    history = rollout.turn(HELLO, CALL.replace("NAME", "run"), dialect)
    body = with_result(dialect, history, [MEDIA[dialect][index]])
    engine.play(Script(tokens(answering("Seen."))))
    last = rollout.http.post(rollout.url + ROUTES[dialect], json=body)
    rollout.generations.append((engine.requests[0]["input_ids"], tokens(answering("Seen."))))
    turns = 2
    if dialect == "responses":  # its messages come from the store
        rollout.sample(HELLO, answering("Again."), dialect, previous_response_id=last.json()["id"])
        turns = 3
    assert rollout.shape() == [(turns,)] and warnings_of(last) == ["image_not_shown"]


@pytest.mark.parametrize(
    ("source", "shown", "warnings"),
    [
        ({"type": "text", "media_type": "text/plain", "data": "Tea."}, "Tea.", []),
        ({"type": "content", "content": "Tea."}, "Tea.", []),
        (
            {"type": "content", "content": [{"type": "text", "text": "Tea."}, MEDIA["messages"][0]]},
            "Tea.\n[The image here",
            ["image_not_shown"],
        ),
    ],
)
def test_a_document_of_text_in_a_result_is_its_text(rollout, engine, tokens, prompt, source, shown, warnings):
    parts = [{"type": "document", "source": source, "title": "Menu", "context": None}]
    body = with_result("messages", [*HELLO, calling(call("a", "{}")), result("a", "")], parts)
    engine.play(Script(tokens("one<|im_end|>")))
    assert warnings_of(rollout.http.post(ROUTES["messages"], json=body)) == warnings
    assert f"Menu\n{shown}" in prompt()


def test_a_users_own_image_is_refused_though_a_result_has_one_too(rollout):
    image = MEDIA["chat"][0]
    messages = [*HELLO, calling(call("a", "{}")), result("a", [image]), say("user", [image])]
    response = rollout.http.post(ROUTES["chat"], json={"messages": messages})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages[3].content[0]")


def deferring(dialect, body, *names):
    for name in names:
        tool = {"name": name, "description": f"About {name}.", "defer_loading": True}
        as_chat = {"type": "function", "function": tool | {"parameters": SCHEMA}}
        body = body | {"tools": [*body["tools"], as_chat if dialect == "chat" else tool | {"input_schema": SCHEMA}]}
    return body


@pytest.mark.parametrize(("dialect", "key"), [("messages", "tool_name"), ("chat", "name")])
def test_a_deferred_tool_is_shown_where_it_is_referred_to(rollout, engine, tokens, prompt, dialect, key):
    def post(body, name):
        engine.play(Script(tokens(CALL.replace("NAME", name))))
        return warnings_of(rollout.http.post(rollout.url + ROUTES[dialect], json=body))

    assert post(deferring(dialect, body_of(dialect, HELLO, TOOLS), "hidden"), "run") == []
    before = prompt()
    history = [*HELLO, calling(call("a", '{"cmd": "ls"}')), result("a", "")]
    references = [{"type": "tool_reference", key: name} for name in ("found", "gone")]
    body = deferring(dialect, with_result(dialect, history, references), "found", "hidden")
    assert post(body, "found") == []
    (sample,) = rollout.http.get(rollout.url).json()["samples"]
    assert len(sample["turns"]) == 2 and "hidden" not in prompt() and "found" not in before
    shown = prompt().partition("<tools>\n")[2].partition("\n</tools>")[0].splitlines()
    found = {"name": "found", "description": "About found.", "parameters": SCHEMA}
    assert list(map(json.loads, shown)) == [found, {"name": "gone"}]
    named = {"type": "tool", "name": "hidden"} if dialect == "messages" else {"type": "function", "name": "hidden"}
    assert post(body | {"tool_choice": named}, "hidden") == []
    assert "hidden" in engine.requests[0]["sampling_params"]["structural_tag"]


def test_a_deferred_tool_is_known_though_no_result_refers_to_it(model, tokens):
    """As when a harness has summarised the result away."""
    body = deferring("chat", {"messages": HELLO, "tools": TOOLS}, "hidden")
    assert warnings_in(model.choice(tokens(CALL.replace("NAME", "hidden")), **body)) == []
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "hidden"}]}
    assert "hidden" in model.sent(**body, tool_choice=allowed)["sampling_params"]["structural_tag"]


def test_references_cannot_make_a_huge_prompt_of_a_small_body(rollout):
    tool = {"type": "function", "function": {"name": "long", "description": "a" * 100_000, "defer_loading": True}}
    messages = [result("a", [{"type": "tool_reference", "name": "long"}])] * 200
    error = rollout.http.post(ROUTES["chat"], json={"messages": messages, "tools": [*TOOLS, tool]}).json()["error"]
    assert error["param"] == "messages[159]" and "16,000,000" in error["message"]


@pytest.mark.parametrize(
    ("dialect", "others"),
    [
        ("messages", [{"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}, PLAIN]),
        ("messages", []),
        ("chat", []),
    ],
)
def test_tools_that_nothing_could_search_for_are_offered_like_any_other(tmp_path, dialect, others):
    model = load(models.byte_level(tmp_path, template="{{ tools | tojson }}" + models.TEMPLATE))
    body = deferring(dialect, {"messages": HELLO, "tools": others, "max_tokens": 9}, "hidden")
    shown = model.decode(model.prompt(ROUTES[dialect], **body))
    assert "About hidden." in shown and "defer_loading" not in shown


@pytest.mark.parametrize("dialect", ROUTES)
@pytest.mark.parametrize(
    ("output", "end", "is_flagged"),
    [
        (CALL, "stop", True),
        (CALL[:45], "length", True),
        (f"<think>{CALL.removesuffix('<|im_end|>')} No.</think>one<|im_end|>", "stop", False),
        ("one<|im_end|>", "stop", False),
    ],
)
def test_a_call_under_tool_choice_none_is_text_with_a_warning(rollout, dialect, output, end, is_flagged):
    choice = {"type": "none"} if dialect == "messages" else "none"
    whole = rollout.sample(HELLO, output, dialect, end, tool_choice=choice)
    assert warnings_of(whole) == ["call_not_allowed"] * is_flagged and ("<tool_call>" in whole.text) == ("{" in output)
    streamed = rollout.sample(HELLO, output, dialect, end, tool_choice=choice, stream=True)
    assert ("call_not_allowed" in json.dumps(events_of(streamed.text))) == is_flagged
