"""Images in each dialect: what the engine is sent, what the client is told, and what is refused."""

import base64
from itertools import count

import pytest

from support import limits
from support.engine import Engine, Script, breaking
from support.episodes import ROUTES
from support.models import CONTEXT, TEMPLATE, TOOLS, add_weights
from support.processes import HELLO, add_up, run, serving
from support.vision import MARKER, PAD, VIDEO, asking, data_url, parts, picture, png, vision_model

USER, ASSISTANT = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
COUNTING = {"responses": "/v1/responses/input_tokens", "messages": "/v1/messages/count_tokens"}
ONE, TWO = picture(64), picture(96)
_shades = count(1)


def unseen(width=64):
    """An image whose count the server cannot remember."""
    return picture(width, next(_shades))


def body_of(dialect, messages):
    return {"input": messages} if dialect == "responses" else {"messages": messages, "max_tokens": 9}


def prompt_of(response):
    assert response.status_code == 200, response.text
    return response.json()["prompt_token_ids"]


def refusal_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("dialect", ROUTES)
def test_images_stand_in_their_place_among_the_text(front, seeing, encode, dialect):
    body = body_of(dialect, asking("one", ONE, TWO, "two", dialect=dialect))
    reply = front.post(ROUTES[dialect], **body).raise_for_status().json()
    wanted = encode(USER, "one", ONE, TWO, "two", ASSISTANT)
    assert [(each["input_ids"], each["image_data"]) for each in seeing.requests] == [(wanted, [ONE, TWO])]
    assert reply["usage"]["prompt_tokens" if dialect == "chat" else "input_tokens"] == len(wanted)


@pytest.mark.parametrize("episode", ["", "/episodes/counted"])
@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_a_count_has_the_images_tokens(front, encode, dialect, episode):
    image = unseen(128)
    counted = front.post(episode + COUNTING[dialect], **body_of(dialect, asking(image, dialect=dialect))).json()
    assert counted["input_tokens"] == len(encode(USER, image, ASSISTANT))


def test_tokenize_gives_the_expanded_ids(front, encode):
    image = unseen(128)
    assert front.post("/tokenize", messages=asking(image)).json()["tokens"] == encode(USER, image, ASSISTANT)


def test_a_stream_has_the_expanded_prompt(front, encode):
    stream = front.chat(messages=asking(TWO), stream=True, return_prompt_token_ids=True)
    assert add_up(stream.text)["prompts"] == [encode(USER, TWO, ASSISTANT)]


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_tools_result_may_have_images(front, seeing, encode, dialect):
    content = parts("tea", ONE, dialect=dialect)
    call = {"name": "now", "arguments": "{}"}
    rest = {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
            {"role": "tool", "tool_call_id": "a", "content": content},
        ],
        "responses": [
            {"type": "function_call", "call_id": "a", **call},
            {"type": "function_call_output", "call_id": "a", "output": content},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "now", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]},
        ],
    }[dialect]
    front.post(ROUTES[dialect], **body_of(dialect, HELLO + rest)).raise_for_status()
    ending = encode("<|im_start|>tool\ntea", ONE, ASSISTANT)
    assert seeing.requests[0]["input_ids"][-len(ending) :] == ending


def test_images_follow_their_results_when_those_are_put_in_order(front, seeing, encode):
    calls = [{"id": name, "function": {"name": "now", "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": parts(url)} for name, url in (("b", TWO), ("a", ONE))]
    front.choice(messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS)
    ending = encode(ONE, "<|im_end|>\n<|im_start|>tool\n", TWO, ASSISTANT)
    (request,) = seeing.requests
    assert (request["input_ids"][-len(ending) :], request["image_data"]) == (ending, [ONE, TWO])


def test_the_template_may_number_images(front, encode):
    fields = {"chat_template_kwargs": {"add_vision_id": True}, "return_prompt_token_ids": True}
    wanted = encode(USER, "Picture 1: ", ONE, "Picture 2: ", TWO, ASSISTANT)
    assert prompt_of(front.chat(messages=asking(ONE, TWO), **fields)) == wanted


def test_an_image_is_counted_once(front, seeing):
    image = unseen()
    for _ in range(2):
        front.choice(messages=asking(image, image), n=2)
    assert seeing.counted == [image]


def test_so_are_hundreds(front, seeing):
    images = [picture(width, shade) for width in (32, 96) for shade in range(150)]
    for start in [*range(0, 300, 10)] * 2:
        assert front.post("/tokenize", messages=asking(*images[start : start + 10])).is_success
    assert len(seeing.counted) == len(set(seeing.counted)) > 250  # other tests may have sent a few


def test_a_request_without_images_is_sent_as_ever(front, seeing):
    front.choice()
    assert (seeing.counted, set(seeing.requests[0])) == ([], {"input_ids", "rid", "stream", "sampling_params"})


def test_the_limit_counts_an_images_tokens(front, seeing, encode):
    room = CONTEXT - len(encode(USER, TWO, ASSISTANT))
    assert "context length" in refusal_of(front.chat(messages=asking(TWO), max_tokens=room + 1))
    assert seeing.requests == [] and front.choice(messages=asking(TWO), max_tokens=room)


def after(first, *pieces):
    return [*asking(first), {"role": "assistant", "content": "tea"}, *asking(*pieces)]


def test_an_exact_prefix_has_the_expanded_ids(front, seeing, encode):
    prefix = encode(USER, ONE, ASSISTANT) + encode("t") + encode("ea<|im_end|>")
    reply = front.chat(messages=after(ONE, TWO), required_prefix_token_ids=prefix, return_prompt_token_ids=True)
    assert prompt_of(reply) == seeing.requests[0]["input_ids"] == prefix + encode("\n", USER, TWO, ASSISTANT)
    assert seeing.requests[0]["image_data"] == [ONE, TWO] and "prefix_mismatch" not in reply.text


def test_input_ids_take_their_images_from_the_messages(front, seeing, encode):
    ids = encode("one", TWO, "two")
    front.choice(input_ids=ids, messages=asking(TWO))
    assert (seeing.requests[0]["input_ids"], seeing.requests[0]["image_data"]) == (ids, [TWO])


@pytest.mark.parametrize(
    ("given", "messages", "problem"),
    [
        (TWO, after(ONE, "more"), "image 1 has 6 tokens here, and the engine makes 4"),
        (ONE, after("one", "more"), "the messages have no image"),
        (ONE, after("one", TWO), "places for 2 images, and the messages have 1"),
        ("one", after(ONE, "more"), "places for 0 images"),
    ],
)
def test_a_prefix_must_go_with_the_images(front, encode, given, messages, problem):
    prefix = encode(USER, given, ASSISTANT, "tea<|im_end|>")
    said = refusal_of(front.chat(messages=messages, required_prefix_token_ids=prefix))
    assert said.startswith("required_prefix_token_ids: ") and problem in said


def test_a_break_is_resumed_with_the_images(front, seeing, encode):
    ids = encode("one two three<|im_end|>")
    seeing.play(breaking(Script(ids), {1: "abort", 2: "cut"}))
    assert add_up(front.chat(messages=asking(TWO), stream=True, return_token_ids=True).text)["ids"] == ids
    assert [each["image_data"] for each in seeing.requests] == [[TWO]] * 3


def test_a_client_resumes_with_the_images(front, seeing, encode):
    front.choice(messages=asking(TWO), resume_token_ids=encode("one"))
    assert seeing.requests[0]["input_ids"] == encode(USER, TWO, ASSISTANT) + encode("one")
    assert "resume_token_ids: " in refusal_of(front.chat(messages=asking(TWO), resume_token_ids=encode(PAD)))


def test_a_sampled_pad_is_not_sent_back(front, seeing, encode):
    seeing.play(Script(encode("one", PAD), "abort"), Script(encode("tea<|im_end|>")))
    assert front.choice(messages=asking(TWO))["message"]["content"] == "tea"
    assert [each["input_ids"] for each in seeing.requests] == [encode(USER, TWO, ASSISTANT)] * 2


def test_counting_outlasts_a_break(front, seeing):
    aborted = {"meta_info": {"completion_tokens": 0, "finish_reason": {"type": "abort"}}}
    seeing.counting = [503, lambda _: aborted]
    assert front.choice(messages=asking(unseen())) and len(seeing.counted) == 3


@pytest.mark.parametrize("text", [PAD, MARKER, VIDEO])
def test_text_that_holds_a_pad_is_refused_beside_images(front, seeing, text):
    messages = [*asking(ONE), {"role": "user", "content": f"see {text}"}]
    assert refusal_of(front.chat(messages=messages)).startswith("messages[1]: this holds <|")
    assert seeing.requests == [] and front.choice(messages=messages[1:])


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("picture.png", "paths and other schemes"),
        ("/tmp/picture.png", "paths and other schemes"),
        ("file:///tmp/picture.png", "paths and other schemes"),
        ("HTTP://127.0.0.1/picture.png", "paths and other schemes"),
        ("data:image/png,plain", "paths and other schemes"),
        (ONE.partition(",")[2], "paths and other schemes"),
        ("data:image/png;base64,/../picture.png", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (data_url(b"<svg/>"), "expected a PNG"),
        pytest.param(data_url(png(64).ljust(limits.IMAGE_BYTES + 1)), "the limit is", id="large"),
    ],
)
def test_only_an_images_bytes_reach_the_engine(front, seeing, url, problem):
    said = refusal_of(
        front.chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
    )
    assert said.startswith("messages[0].content[0].image_url.url: ") and problem in said
    assert seeing.counted == seeing.requests == []


def test_a_data_url_is_written_anew(front, seeing):
    front.choice(messages=asking(f"data:../a.png;base64,{base64.encodebytes(png(64)).decode()}"))
    assert seeing.requests[0]["image_data"] == [ONE]


@pytest.mark.parametrize(
    ("dialect", "part", "field"),
    [
        ("chat", {"type": "image_url", "image_url": {"url": ONE, "detail": "low"}}, "messages[0].content[1].image_url.detail"),
        ("chat", {"type": "image_url", "image_url": {"url": ONE, "max_dynamic_patch": 1}}, "messages[0].content[1].image_url.max_dynamic_patch"),
        ("chat", {"type": "input_audio"}, "messages[0].content[1]"),
        ("responses", {"type": "input_image", "file_id": "f"}, "input[0].content[1].file_id"),
        ("responses", {"type": "input_image", "image_url": "a.png"}, "input[0].content[1].image_url"),
        ("responses", {"type": "input_file"}, "input[0].content[1]"),
        ("messages", {"type": "image", "source": {"type": "file"}}, "messages[0].content[1].source.type"),
        ("messages", {"type": "image", "source": {"type": "url", "url": "a.png"}}, "messages[0].content[1].source.url"),
        ("messages", {"type": "document"}, "messages[0].content[1]"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_clients_field(front, dialect, part, field):
    messages = [{"role": "user", "content": [*parts(ONE, dialect=dialect), part]}]
    assert refusal_of(front.post(ROUTES[dialect], **body_of(dialect, messages))).startswith(f"{field}: ")


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_only_users_and_tools_have_images(front, role):
    assert "messages[0].content[0]: " in refusal_of(
        front.chat(messages=[{"role": role, "content": parts(ONE)}, *HELLO])
    )


def test_there_is_a_limit_to_their_count(front):
    assert f"at most {limits.IMAGES} images" in refusal_of(front.chat(messages=asking(*[ONE] * (limits.IMAGES + 1))))


def test_options_for_images_are_not_ignored(front):
    options = {"mm_processor_kwargs": {"max_pixels": 9}}
    assert refusal_of(front.chat(messages=asking(ONE), **options)).startswith("mm_processor_kwargs: ")
    assert front.choice(**options)


def with_prompt(change):
    return lambda reply: reply | {"prompt_token_ids": change(reply["prompt_token_ids"])}


@pytest.mark.parametrize(
    ("counting", "problem"),
    [
        (400, "Could not decode image"),
        (with_prompt(lambda ids: ids[:5] + ids[-1:]), "ignores images"),
        (with_prompt(lambda ids: ids[2:]), "exact tokens cannot be kept"),
        (with_prompt(lambda ids: None), "a newer SGLang"),
    ],
)
def test_what_the_engine_cannot_do_with_an_image_is_refused(front, seeing, counting, problem):
    seeing.counting = [counting]
    said = refusal_of(
        front.post("/v1/responses", input=HELLO + asking(unseen(), dialect="responses"), instructions="a")
    )
    assert said.startswith("input[1].content[0]: ") and problem in said and seeing.requests == []


def test_an_engine_that_counts_otherwise_now_is_an_error_once(front, seeing):
    messages = asking(unseen())
    before = front.chat(messages=messages).json()["usage"]["prompt_tokens"]
    seeing.tokens_of = lambda _: 9
    assert "had counted" in refusal_of(front.chat(messages=messages), 502)
    assert front.chat(messages=messages).json()["usage"]["prompt_tokens"] == before + 5


def test_a_web_url_needs_the_flag(front, seeing):
    url = f"{seeing.url}/picture.png"
    assert "--allow-image-urls" in refusal_of(front.chat(messages=asking(url)))
    assert seeing.counted == []


def test_the_flags_for_web_urls_and_escaping(seeing, encode):
    url, seeing.tokens_of = f"{seeing.url}/picture.png", lambda _: 4
    with serving("--backend", seeing.url, "--allow-image-urls", "--escape-special-tokens") as server:
        for _ in range(2):
            prompt = prompt_of(server.chat(messages=asking("<|box|>", url), return_prompt_token_ids=True))
        assert "paths and other schemes" in refusal_of(server.chat(messages=asking("data:a.png")))
    assert prompt == encode(USER, "<|box") + encode("|>", ONE, ASSISTANT)
    assert seeing.counted == [url, url] and seeing.requests[0]["image_data"] == [url]


def test_a_text_only_model_refuses_by_name(server):
    assert "messages[0].content[1]: this model takes no images" in refusal_of(server.chat(messages=asking("a", ONE)))


def test_a_result_has_its_image_shown_and_a_note_for_its_document(front, seeing):
    def answer(*content):
        return front.chat(messages=[*HELLO, {"role": "tool", "tool_call_id": "a", "content": list(content)}])

    (warning,) = answer({"type": "file"}, *parts(ONE)).json()["choices"][0]["tokenkeep"]["warnings"]
    assert "document at messages[1].content[0]" in warning["message"] and seeing.requests[0]["image_data"] == [ONE]
    assert refusal_of(answer(*parts("data:image/png;base64,AAAA"))).startswith("messages[1].content[0].image_url.url: ")


def test_a_results_image_is_a_note_if_the_engine_runs_the_model_for_text_alone(front, seeing):
    seeing.counting = [with_prompt(lambda ids: ids[:5] + ids[-1:])]
    choice = front.choice(messages=[*HELLO, {"role": "tool", "tool_call_id": "a", "content": parts(unseen())}])
    assert choice["tokenkeep"]["warnings"][0]["code"] == "image_not_shown" and "image_data" not in seeing.requests[0]


def test_a_template_that_shows_no_image_is_refused(tmp_path):
    with Engine(vision_model(tmp_path, TEMPLATE)) as engine, serving("--backend", engine.url) as server:
        assert f"does not put one {PAD}" in refusal_of(server.chat(messages=asking(ONE)))


def test_the_local_engine_refuses(tmp_path):
    with serving("--model", add_weights(vision_model(tmp_path))) as server:
        assert "the local engine takes no images" in refusal_of(server.chat(messages=asking(ONE)))


def test_a_recording_replays(seeing, tmp_path):
    body = {"messages": asking("one", TWO), "logprobs": True, "return_prompt_token_ids": True}
    with serving("--backend", seeing.url, "--record", tmp_path) as server:
        first = server.chat(**body).raise_for_status().json()
    (path,) = tmp_path.iterdir()
    assert '"tokenkeep_recording":2' in path.read_text() and run("inspect", path).returncode == 0
    with serving("--replay", tmp_path) as server:
        assert server.chat(**body).json() == first
