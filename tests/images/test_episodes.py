"""The sixth law over images, and what the store keeps of them."""

import json

import pytest
from safetensors.numpy import load

from support.engine import Script
from support.episodes import ROUTES, Rollout
from support.frontend import in_this_process
from support.processes import HELLO, run
from support.stores import sql
from support.vision import PAD, asking, parts, picture, png, tokens_of

ONE, TWO = picture(64), picture(96)
ANSWER = {"role": "assistant", "content": "tea"}


@pytest.fixture
def new_rollout(front, seeing, encode):
    # Letter by letter, so that rendering an answer again would give other tokens.
    def tokens(text):
        return [token for letter in text.removesuffix("<|im_end|>") for token in encode(letter)] + encode("<|im_end|>")

    return lambda: Rollout(front.http, seeing, tokens)


@pytest.fixture
def rollout(new_rollout):
    return new_rollout()


def images_of(sample, pad):
    """Once each is seen to have its own pads, and no pad to be left."""
    ranges = [range(*each) for each in sample["image_tokens"]]
    assert list(map(len, ranges)) == list(map(tokens_of, sample["images"]))
    assert [at for each in ranges for at in each] == [
        at for at, token in enumerate(sample["input_ids"]) if token == pad
    ]
    return sample["images"]


def test_turns_with_images_make_one_sample(rollout, seeing):
    history = rollout.turn(asking("one", ONE), "tea")
    history = rollout.turn(history + asking(TWO, ONE), "two")
    rollout.turn(history + HELLO, "three")
    (sample,) = rollout.samples()
    assert images_of(sample, seeing.pad) == seeing.requests[0]["image_data"] == [ONE, TWO, ONE]


def test_an_image_is_the_same_in_every_dialect(rollout):
    rollout.turn(asking("one", ONE), "tea", tools=[])
    for dialect, name in ("responses", "input"), ("messages", "messages"):
        body = {name: [*asking("one", ONE, dialect=dialect), ANSWER, *HELLO], "max_tokens": 9}
        rollout.http.post(rollout.url + ROUTES[dialect], json=body).raise_for_status()
        rollout.generations.append((rollout.engine.requests[-1]["input_ids"], rollout.tokens("tea")))
    assert rollout.shape() == [(2,), (2, "resampled", 3)]


@pytest.mark.parametrize("changed", [("one", picture(64, shade=255)), (ONE, "one"), ("one",)], ids=range(3))
def test_a_changed_image_is_a_changed_history(rollout, changed):
    rollout.turn(asking("one", ONE), "tea")
    rollout.turn([*asking(*changed), ANSWER, *HELLO], "two")
    assert rollout.shape() == [(1,), (1, "history_changed", 0)]
    assert rollout.samples()[1].get("images", []) == [piece for piece in changed if piece != "one"]


def test_a_branch_has_the_images_that_it_shares(rollout, seeing):
    history = rollout.turn(asking(ONE), "tea")
    rollout.turn(history + asking(TWO), "two")
    rollout.turn(history + HELLO, "three")
    assert [images_of(each, seeing.pad) for each in rollout.samples()] == [[ONE, TWO], [ONE]]


def test_a_previous_response_brings_its_images(rollout, seeing):
    first = rollout.sample(HELLO, "tea", "responses", input=asking("one", ONE, "two", dialect="responses")).json()
    rollout.sample(HELLO, "two", "responses", input=asking(TWO, dialect="responses"), previous_response_id=first["id"])
    (sample,) = rollout.samples()
    assert images_of(sample, seeing.pad) == [ONE, TWO]


def test_a_retry_gets_the_first_reply(rollout, seeing):
    fields = {"headers": {"idempotency-key": "a"}, "return_prompt_token_ids": True}
    first = rollout.sample(asking(TWO), "tea", **fields).json()
    assert rollout.send(asking(TWO), **fields).json() == first and len(seeing.requests) == 1


def test_a_limit_is_lowered_to_what_fits_beside_the_images(rollout, seeing):
    rollout.turn(asking(TWO), "tea", max_tokens=10**6)
    (request,) = seeing.requests
    assert len(request["input_ids"]) + request["sampling_params"]["max_new_tokens"] == seeing.context


def test_a_turn_that_sampled_a_pad_is_not_continued_beside_images(rollout, seeing, encode):
    ids = encode("tea", PAD, "<|im_end|>")
    seeing.play(Script(ids))
    rollout.send(asking(ONE)).raise_for_status()
    rollout.generations.append((seeing.requests[0]["input_ids"], ids))
    rollout.turn([*asking(ONE), ANSWER, *asking(TWO)], "two")
    assert rollout.shape() == [(1,), (1, "history_changed", 1)]


def test_a_web_url_is_refused_whatever_the_flag(rollout, seeing, tmp_path):
    messages = [{"role": "user", "content": parts(f"{seeing.url}/picture.png")}]
    assert "keeps each image's bytes" in rollout.send(messages).text
    seeing.tokens_of = lambda _: 2
    with in_this_process(seeing, tmp_path / "episodes.db", allow_image_urls=True) as (http, _):
        response = http.post("/episodes/a/v1/chat/completions", json={"messages": messages})
    assert response.status_code == 400 and "keeps each image's bytes" in response.text


def test_an_image_is_stored_once_and_goes_with_its_last_episode(new_rollout, image_store):
    def copies():
        return len(sql(image_store, "SELECT 1 FROM images WHERE bytes = :png", png=png(80)))

    rollouts = [new_rollout(), new_rollout()]
    for each in rollouts:
        each.turn(each.turn(asking(picture(80)), "tea") + asking(picture(80)), "two")
    for each in rollouts:
        assert copies() == 1 and each.samples()[0]["images"] == [picture(80)] * 2
        each.http.delete(each.url).raise_for_status()
    assert copies() == 0


def test_exported_rows_have_their_images(new_rollout, image_store, tmp_path):
    plain, seen = new_rollout(), new_rollout()
    plain.turn(HELLO, "tea")
    seen.turn(asking(TWO), "tea")
    assert run("episodes", image_store, "--export", tmp_path / "rows").returncode == 0
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    exported = {row["episode_id"]: (row["images"], row["image_tokens"]) for row in rows}
    assert exported[seen.id] == ([TWO], seen.samples()[0]["image_tokens"]) and exported[plain.id] == ([], [])
    assert rows[0]["images"], "`datasets` takes a column's type from the first rows"


def test_safetensors_hold_each_images_file(front):
    front.post("/episodes/files/v1/chat/completions", messages=asking(picture(32), picture(48))).raise_for_status()
    (sample,) = front.http.get("/episodes/files").json()["samples"]
    tensors = load(front.http.get("/episodes/files?format=safetensors").content)
    assert [tensors[f"0.images.{number}"].tobytes() for number in range(2)] == [png(32), png(48)]
    assert tensors["0.image_tokens"].tolist() == sample["image_tokens"]
