"""Silent streams. The engine is held until pings have come, so no test waits for a time."""

import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import anthropic
import openai
import pytest
from aiohttp import web
from openai.types import Completion

from support.engine import Engine, Loopback, Script
from support.frontend import CHAT, COMPLETIONS, MESSAGES, RESPONSES, in_this_process
from support.processes import HELLO, add_up, events_of, free_port
from support.replies import report
from tokenkeep_frontend.server import pings

BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 99},
}
PINGS = {CHAT: '"delta":{},', COMPLETIONS: '"text":"",', RESPONSES: "event: response.in_pr", MESSAGES: "event: ping"}
TEXT = " one two"


@pytest.fixture(autouse=True)
def quick_pings():
    with patch.object(pings, "_TICK_SECONDS", 0.002):
        yield


@pytest.fixture(scope="module")
def http(engine, tmp_path_factory):
    with in_this_process(engine, tmp_path_factory.mktemp("store") / "episodes.db") as (http, _):
        yield http


def read(http, route, release, prefix="", after="", **fields):
    """The stream's text. `release` is called at the third ping that follows the text `after`."""
    text = ""
    with http.stream("POST", prefix + route, json=BODIES[route] | {"stream": True} | fields) as response:
        assert response.status_code == 200
        for piece in response.iter_text():
            text += piece
            if release and after in text and text[text.find(after) :].count(PINGS[route]) >= 3:
                release, _ = None, release()
    assert release is None
    return text


class Saved(Loopback):
    def __init__(self, text):
        super().__init__(0)
        self.text = text

    async def _handle(self, request):
        await request.read()
        return web.Response(text=self.text, content_type="text/event-stream")


def answer_by_sdk(route, text):
    """What the strictest reader of the route's own SDK makes of a stream."""
    kind = anthropic.Anthropic if route == MESSAGES else openai.OpenAI
    body = BODIES[route] | {"model": "any"}
    with Saved(text) as saved, kind(base_url=saved.url, api_key="none", max_retries=0) as client:
        if route == COMPLETIONS:
            chunks = client.post("/", cast_to=Completion, stream=True, stream_cls=openai.Stream[Completion])
            return "".join(chunk.choices[0].text for chunk in chunks)
        if route == MESSAGES:
            with client.messages.stream(**body) as stream:
                return stream.get_final_text()
        if route == RESPONSES:
            with client.responses.stream(**body) as stream:
                return stream.get_final_response().output_text
        with client.chat.completions.stream(**body) as stream:
            message = stream.get_final_completion().choices[0].message
        assert message.role == "assistant"
        return message.content


def check(route, text):
    events = events_of(text)
    assert answer_by_sdk(route, text) == TEXT and report(*events).findings == []
    if route == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert text.count("event: response.created") == 1


@contextmanager
def before_the_first_token(engine, script):
    released = threading.Event()
    engine.play(lambda request: released.wait(60) and script)
    try:
        yield released.set
    finally:
        released.set()


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_has_pings_before_its_first_token(http, engine, tokens, route):
    with before_the_first_token(engine, Script(tokens(TEXT, "<|im_end|>"))) as release:
        check(route, read(http, route, release, return_token_ids=True))


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_has_pings_in_a_pause(http, engine, tokens, route):
    engine.play(Script(tokens(TEXT, "<|im_end|>"), gate=(gate := threading.Event())))
    prefix = "" if route == COMPLETIONS else f"/episodes/paused{len(route)}"
    text = read(http, route, gate.set, prefix, after='" one"')
    check(route, text)
    if route == RESPONSES:  # a client may take a ping's output in place of its own sum
        outputs = [event["response"]["output"] for event in events_of(text) if event["type"] == "response.in_progress"]
        assert [" one"] in [[item["content"][0]["text"] for item in output] for output in outputs]


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_has_pings_while_it_waits_for_an_engine(folder, tokens, tmp_path, route):
    late = Engine(folder, free_port())
    late.play(Script(tokens(TEXT, "<|im_end|>")))
    with ExitStack() as stack, in_this_process(late, tmp_path / "episodes.db", model=str(folder)) as (http, _):
        prefix = "" if route == COMPLETIONS else "/episodes/late"
        check(route, read(http, route, lambda: stack.enter_context(late), prefix))


def test_tokens_that_write_nothing_are_silence(http, engine, tokens):
    engine.play(Script(tokens("<|box|>") * 3000, "length", pause=0.01))
    with http.stream("POST", MESSAGES, json=BODIES[MESSAGES] | {"stream": True, "max_tokens": 3000}) as response:
        lines = response.iter_lines()
        assert "event: message_start" in lines and "event: ping" in lines


@pytest.mark.parametrize("route", BODIES)
def test_an_error_after_a_ping_is_an_event(http, engine, route):
    with before_the_first_token(engine, Script([], "400")) as release:
        text = read(http, route, release)
    assert "scripted refusal" in events_of(text)[-1]["error"]["message"]
    with pytest.raises((openai.APIError, anthropic.APIError), match="scripted refusal"):
        answer_by_sdk(route, text)


def test_chats_first_chunk_keeps_the_prompt_and_no_ping_follows_a_finish(http, engine, tokens):
    ids, gate = tokens(TEXT, "<|im_end|>"), threading.Event()
    engine.play(Script(ids, step=len(ids)), Script(ids, gate=gate))
    text = read(http, CHAT, gate.set, after='"finish_reason":"stop"', n=2)
    assert [add_up(text, index)["content"] for index in range(2)] == [TEXT, TEXT]
    with before_the_first_token(engine, Script(ids)) as release:
        first, *_ = events_of(read(http, CHAT, release, return_token_ids=True))
    assert first["prompt_token_ids"] == engine.requests[0]["input_ids"]


def test_a_reply_that_is_not_streamed_has_none(http, engine, tokens):
    engine.play(Script(tokens(TEXT, "<|im_end|>"), pause=0.05))
    assert http.post(CHAT, json=BODIES[CHAT]).json()["choices"][0]["message"]["content"] == TEXT
