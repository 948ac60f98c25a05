"""Images on the real SGLang, with a tiny Qwen3-VL of random weights."""

import json
from pathlib import Path

import httpx
import pytest
from tokenizers import Tokenizer

from support.processes import add_up, background, free_port, scores, serving, status_of, wait_until_up
from support.vision import MARKER, asking, data_url, picture, png, vision_model

DARK, LIGHT = picture(96), picture(128, shade=255)
FIRST = asking("one", DARK, "two", LIGHT)
FIRST_TEXT = f"<|im_start|>user\none{MARKER}two{MARKER}<|im_end|>\n<|im_start|>assistant\n"
GREEDY = {
    "temperature": 0,
    "max_tokens": 12,
    "logprobs": True,
    "return_token_ids": True,
    "return_prompt_token_ids": True,
}


def add_vision_weights(folder):
    import torch
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    given = json.loads((folder / "config.json").read_text())
    generation = (folder / "generation_config.json").read_text()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
    text = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    text |= {key: given[key] for key in ("vocab_size", "max_position_embeddings", "eos_token_id")}
    patches = {"patch_size": 16, "temporal_patch_size": 2}
    vision = sizes | patches | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "spatial_merge_size": 2}
    config = Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        tie_word_embeddings=False,
        **{key: value for key, value in given.items() if key.startswith(("image_", "video_", "vision_"))},
    )
    torch.manual_seed(0)
    Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    common = patches | {"merge_size": 2, "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}
    common |= {"processor_class": "Qwen3VLProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for name, kind in {
        "preprocessor": {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / f"{name}_config.json").write_text(json.dumps(common | kind))
    return folder


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    return add_vision_weights(vision_model(tmp_path_factory.mktemp("vision")))


@pytest.fixture(scope="module")
def vision_engine(vision_folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    # Compiling would add a minute to the first request with an image.
    command = ["env", "TORCHDYNAMO_DISABLE=1", Path(__file__).parent / "sglang-cpu", vision_folder, port]
    command += ["--incremental-streaming-output", "--mm-attention-backend", "sdpa", "--skip-server-warmup"]
    with background(command) as process:
        wait_until_up(process, lambda: status_of(f"{url}/health") == 200, seconds=900)
        yield url


@pytest.fixture(scope="module", params=["engine", "router"])
def front(request, vision_engine, routing, tmp_path_factory):
    flags = ["--episodes", tmp_path_factory.mktemp("store") / "episodes.db", "--backend"]
    if request.param == "engine":
        with serving(*flags, vision_engine) as server:
            yield server
    else:
        with routing("--worker-urls", vision_engine) as router, serving(*flags, router) as server:
            yield server


@pytest.fixture(scope="module")
def tokenizer(vision_folder):
    return Tokenizer.from_file(str(vision_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def generate(vision_engine):
    """The expanded prompt and the scored tokens, from the engine itself."""

    def generate(ids, images):
        body = {"input_ids": ids, "image_data": images, "return_logprob": True, "return_prompt_token_ids": True}
        body["sampling_params"] = {"temperature": 0, "max_new_tokens": GREEDY["max_tokens"]}
        reply = httpx.post(f"{vision_engine}/generate", json=body, trust_env=False, timeout=300).json()
        scored = reply["meta_info"]["output_token_logprobs"]
        return reply["prompt_token_ids"], [(token, pytest.approx(score, abs=1e-3)) for score, token, _ in scored]

    return generate


@pytest.fixture(scope="module")
def direct(generate, tokenizer):
    return generate(tokenizer.encode(FIRST_TEXT).ids, [DARK, LIGHT])


def test_the_model_sees_its_images(generate, tokenizer, direct):
    """Otherwise no test here could tell one image from another."""
    prompt, scored = generate(tokenizer.encode(FIRST_TEXT).ids, [picture(96, shade=255), LIGHT])
    assert prompt == direct[0] and [token for token, _ in scored] != [token for token, _ in direct[1]]


def test_a_whole_reply_is_the_engines(front, direct):
    reply = front.chat(messages=FIRST, **GREEDY).raise_for_status().json()
    assert (reply["prompt_token_ids"], scores(reply["choices"][0]["logprobs"]["content"])) == direct
    assert reply["usage"]["prompt_tokens"] == front.post("/tokenize", messages=FIRST).json()["count"] == len(direct[0])


def test_a_stream_is_the_engines(front, direct):
    total = add_up(front.chat(messages=FIRST, stream=True, **GREEDY).text)
    assert (*total["prompts"], scores(total["entries"])) == direct


def test_a_stop_string(front, direct, tokenizer):
    texts = [tokenizer.decode([token]) for token, _ in direct[1]]
    last = next(
        at for at, text in enumerate(texts) if at and text and text.isascii() and text not in "".join(texts[:at])
    )
    reply = front.chat(messages=FIRST, stop=texts[last], **GREEDY).raise_for_status().json()
    (choice,) = reply["choices"]
    assert (reply["prompt_token_ids"], choice["finish_reason"]) == (direct[0], "stop")
    assert scores(choice["logprobs"]["content"]) == direct[1][: last + 1]


def test_a_prompt_with_images_is_scored(front, direct, vision_engine, tokenizer):
    body = {"input_ids": tokenizer.encode(FIRST_TEXT).ids, "image_data": [DARK, LIGHT], "return_logprob": True}
    body |= {"logprob_start_len": 0, "sampling_params": {"max_new_tokens": 0}}
    reply = httpx.post(f"{vision_engine}/generate", json=body, trust_env=False, timeout=300).json()
    wanted = [score for score, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]
    entries = front.chat(messages=FIRST, max_tokens=0, prompt_logprobs=0).raise_for_status().json()["prompt_logprobs"]
    found = [entry[str(token)]["logprob"] for token, entry in zip(direct[0][1:], entries[1:], strict=True)]
    assert found == pytest.approx(wanted, abs=1e-3)


def test_a_client_resumes(front, direct):
    choice = front.choice(messages=FIRST, resume_token_ids=[token for token, _ in direct[1][:5]], **GREEDY)
    assert scores(choice["logprobs"]["content"]) == direct[1][5:]


def test_without_a_limit_the_images_leave_less_room(front, direct):
    """Behind the router we name the limit ourselves, and the engine refuses one that is too high."""
    choice = front.choice(messages=FIRST, **GREEDY | {"max_tokens": None, "stop_token_ids": [direct[1][0][0]]})
    assert scores(choice["logprobs"]["content"]) == direct[1][:1]


def test_an_episode_and_an_exact_prefix(front, direct, generate, tokenizer):
    def turn(messages):
        reply = front.post("/episodes/seen/v1/chat/completions", messages=messages, **GREEDY).raise_for_status()
        return [*messages, reply.json()["choices"][0]["message"]]

    history = turn(FIRST) + asking(DARK)
    turn(history)
    (sample,) = front.http.get("/episodes/seen").json()["samples"]

    answer = [token for token, _ in direct[1]]
    rest = tokenizer.encode(f"<|im_end|>\n<|im_start|>user\n{MARKER}<|im_end|>\n<|im_start|>assistant\n").ids
    prompt, scored = generate(tokenizer.encode(FIRST_TEXT).ids + answer + rest, [DARK, LIGHT, DARK])
    columns = zip(sample["input_ids"], sample["logprobs"], sample["loss_mask"], strict=True)
    assert [(token, score) for token, score, loss in columns if loss] == direct[1] + scored
    assert (sample["input_ids"][: len(prompt)], sample["images"]) == (prompt, [DARK, LIGHT, DARK])

    reply = front.chat(messages=history, required_prefix_token_ids=direct[0] + answer, **GREEDY).json()
    assert (reply["prompt_token_ids"], scores(reply["choices"][0]["logprobs"]["content"])) == (prompt, scored)


def test_broken_images_are_the_clients_fault_alone(front):
    """Ten refusals in a row would open the router's circuit."""
    for _ in range(12):
        response = front.chat(messages=asking("one", data_url(png(64)[:40])))
        assert (response.status_code, response.json()["error"]["param"]) == (400, "messages[0].content[1]")
    assert front.choice(messages=FIRST, max_tokens=1)
