"""Bad arguments, refusals, and a server or store that is away."""

import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engine import Script
from support.episodes import HELLO
from support.processes import add_up, eventually, free_port
from tokenkeep.client import Client, ClientError


@pytest.fixture
def client(connect, proxy):
    return connect(proxy.url)


def test_a_url_and_a_key_as_people_give_them(connect, keeping, monkeypatch):
    monkeypatch.setenv("TOKENKEEP_TRAINER_KEY", keeping.http.headers["authorization"].removeprefix("Bearer ") + "\n")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    for ending in "/", "/v1/":
        with connect(keeping.url + ending, None).episode() as rollout:
            assert rollout.url == f"{keeping.url}/episodes/{rollout.id}"


@pytest.mark.parametrize(
    ("url", "key", "words"),
    [
        ("http://127.0.0.1:1", None, "TOKENKEEP_TRAINER_KEY"),
        ("http://127.0.0.1:1", "secret\nsecret", "one line of ASCII"),
        ("127.0.0.1:1", "secret", "must be like http://"),
        ("http://127.0.0.1:port", "secret", "must be like http://"),
        ("http://me:secret@127.0.0.1:1", "secret", "cannot have a user"),
    ],
)
def test_a_bad_url_or_key(url, key, words, monkeypatch):
    monkeypatch.delenv("TOKENKEEP_TRAINER_KEY", raising=False)
    with pytest.raises(ValueError, match=words) as caught:
        Client(url, key)
    assert "secret" not in str(caught.value)


def test_an_error_has_the_servers_words(client, keeping):
    with pytest.raises(ClientError) as caught, client.episode(sampling={"heat": 1}):
        pass
    error, words = pickle.loads(pickle.dumps(caught.value)), keeping.post("/episodes", sampling={"heat": 1}).json()
    assert (error.status, error.code, error.message) == (400, "invalid_request", words["error"]["message"])
    assert str(error) == f"{error.message} (400 invalid_request)"


def test_an_error_never_has_the_key(connect, proxy):
    key, proxy.faults = "a-wrong-" + "secret", ["page", "other"]
    client = connect(proxy.url, key)
    for words in r"Refused</h1> Bearer \[key\] \(403\)", "not one of this version", "401 invalid_api_key":
        with pytest.raises(ClientError, match=words) as caught:
            client.samples("any")
        assert key not in "".join(traceback.format_exception(caught.value))


def test_finish_is_repeated_until_its_answer_is_whole(client, proxy, chat):
    with client.episode() as rollout:
        chat(rollout)
        proxy.faults = ["drop", "cut"]
        (sample,) = rollout.finish(0.5)
    assert sample.reward == 0.5 and proxy.paths.count(f"/episodes/{rollout.id}/finish") == 3


def test_a_block_that_is_left_does_not_read_all_its_tensors(client, proxy, chat):
    with client.episode(columns={"top_logprobs": 20}) as rollout:
        chat(rollout, text="x" * 400)
        proxy.faults = ["cut"]
    assert proxy.paths.count(f"/episodes/{rollout.id}/finish") == 1


def test_opening_is_repeated_only_if_it_was_refused(client, proxy):
    proxy.faults = [503, "drop"]
    with pytest.raises(ClientError, match="may have carried it out") as caught, client.episode():
        pass
    assert proxy.paths == ["/episodes"] * 2 and caught.value.status is None


def test_an_update_has_no_time_out_and_is_not_repeated(connect, proxy, scripted, tmp_path):
    client, proxy.faults = connect(proxy.url, timeout=0.1), [503, "slow"]
    with pytest.raises(ClientError, match="503 away"):
        client.update_weights(tmp_path, 1)
    client.update_weights(tmp_path, 8, load_format="safetensors")
    assert proxy.paths == ["/update_weights_from_disk"] * 2
    sent = {"model_path": str(tmp_path), "weight_version": "8", "load_format": "safetensors"}
    assert sent.items() <= scripted.updates[-1].items()


def test_a_delete_whose_answer_was_lost_is_no_error(client, proxy, keeping):
    with client.episode() as rollout:
        pass
    proxy.faults = ["drop"]
    client.delete(rollout.id)
    assert keeping.http.get(f"/episodes/{rollout.id}").status_code == 404


def test_a_failure_to_finish_never_masks_the_blocks_exception(connect, proxy):
    client, proxy.faults = connect(proxy.url, retry_for=0), [None, 503, None, 503]
    with pytest.raises(KeyError, match="could not be finished: the store is away"), client.episode():
        raise KeyError("mine")
    with pytest.raises(ClientError, match="the store is away"), client.episode():
        pass


def test_a_server_is_waited_for_only_once_it_has_answered(connect, proxy):
    client = connect(proxy.url)
    proxy.stop()
    with pytest.raises(ClientError, match=f"POST {proxy.url}/abort_request got no answer: ConnectError"):
        client.abort_all()
    proxy.start()
    with client.episode() as rollout:
        proxy.stop()
        (restart := threading.Timer(0.03, proxy.start)).start()
        assert rollout.finish(1) == []
    restart.join()


def test_abort_all_ends_a_call_with_its_tokens(client, keeping, scripted):
    scripted.play(Script([40, 41, 42], gate=threading.Event()))
    with ThreadPoolExecutor() as pool, client.episode() as rollout:
        reply = pool.submit(keeping.post, f"/episodes/{rollout.id}/v1/chat/completions", messages=HELLO, stream=True)
        eventually(lambda: scripted.events_sent)
        client.abort_all()
        assert add_up(reply.result().text)["last"]["finish_reason"] == "abort"
        assert rollout.finish()[0].split()["completion_ids"] == [40]


def test_a_pause_that_got_no_answer_says_that_it_may_hold(connect, proxy):
    client, proxy.faults = connect(proxy.url, retry_for=0), ["drop"]
    with pytest.raises(ClientError, match="stays paused"), client.paused():
        pass
    assert proxy.http.get("/health").json()["paused"]
    with client.paused():
        pass
    assert not proxy.http.get("/health").json()["paused"]
