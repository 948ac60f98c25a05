"""Opening and finishing episodes, the feed, and the weights, with both clients."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import numpy as np
import pytest

import tokenkeep.client
from support.histories import say
from support.processes import eventually
from tokenkeep.client import AsyncClient, ClientError


def described(keeping, rollout):
    episode = keeping.http.get(f"/episodes/{rollout.id}").json()
    return episode["status"], episode["reward"]


def key_of(keeping):
    return keeping.http.headers["authorization"].removeprefix("Bearer ")


def test_the_names_are_kept_and_no_frontend_is_imported():
    names = "AsyncClient AsyncRollout Client ClientError FinishedEpisode Rollout Sample pad"
    assert " ".join(tokenkeep.client.__all__) == names
    program = "import sys, tokenkeep.client; print({'tokenkeep_frontend', 'safetensors', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_sample_has_its_episodes_facts(client, chat, scripted, keeping):
    settings = {"sampling": {"temperature": np.float32(0.5)}, "limits": {"turns": 1}, "metadata": {"task": np.int64(7)}}
    with client.episode(group="g", **settings) as rollout:
        assert rollout.base_url == f"{rollout.url}/v1" == f"{keeping.url}/episodes/{rollout.id}/v1"
        history = chat(rollout)
        assert scripted.requests[0]["sampling_params"]["temperature"] == 0.5
        chat(rollout, [*history, say("user", "More")], status=410)
        (sample,) = rollout.finish(np.array([0.25]), rewards={"passed": np.True_}, metadata={"judge": "a"})
    assert (sample.episode_id, sample.group, sample.reward, sample.rewards) == (rollout.id, "g", 0.25, {"passed": 1})
    assert (sample.metadata, sample.limit, rollout.limit) == ({"task": 7, "judge": "a"}, "turns", "turns")
    assert [error["code"] for error in sample.errors] == ["episode_limit"]
    assert client.samples(rollout.id)[0].split() == sample.split()


def test_a_rollout_says_why_it_has_no_samples(client, chat):
    with client.episode() as rollout:
        chat(rollout, status=400, temperature=-1)
        assert rollout.finish(0) == []
    assert "temperature" in rollout.errors[0]["message"]


def test_a_block_without_finish_gives_a_null_reward(client, chat, keeping):
    with client.episode() as forgotten:
        chat(forgotten)
    with pytest.raises(ZeroDivisionError), client.episode() as crashed:
        crashed.finish(1 / 0)
    with pytest.raises(KeyboardInterrupt), client.episode() as interrupted:
        raise KeyboardInterrupt
    assert {described(keeping, each) for each in (forgotten, crashed, interrupted)} == {("finished", None)}
    chat(forgotten, status=410)


def test_an_episode_may_be_deleted_in_its_block(client):
    with client.episode() as rollout:
        client.delete(rollout.id)
    with pytest.raises(ClientError, match="404 episode_not_found"):
        client.delete(rollout.id)
    with pytest.raises(ValueError, match="not an episode's ID"):
        client.samples("")


def test_many_episodes_that_are_cancelled_twice_are_all_finished(keeping, plain):
    group, opened = uuid4().hex, []

    async def play(client, all_open):
        async with client.episode(group=group) as rollout:
            opened.append(rollout.id)
            await all_open.wait()
            await asyncio.Future()

    async def cancel_all():
        async with AsyncClient(keeping.url, key_of(keeping)) as client:
            all_open = asyncio.Barrier(41)
            tasks = [asyncio.create_task(play(client, all_open)) for _ in range(40)]
            await all_open.wait()
            for _ in range(2):
                await asyncio.sleep(0)
                for task in tasks:
                    task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)

    asyncio.run(cancel_all())
    assert sorted(each.id for each in plain.feed(group=group, wait=0)) == sorted(opened)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"reward": float("nan")}, "reward must be finite"),
        ({"reward": "1"}, "reward must be one number"),
        ({"reward": np.ones(2)}, "reward must be one number"),
        ({"rewards": {"a": np.float32("inf")}}, r"rewards\['a'\] must be finite"),
        ({"metadata": {"loss": float("nan")}}, "metadata cannot be sent as JSON"),
        ({"metadata": {1}}, "metadata cannot be sent as JSON: it has a set"),
    ],
)
def test_what_finish_refuses(plain, keeping, arguments, words):
    with plain.episode() as rollout:
        with pytest.raises((TypeError, ValueError), match=words):
            rollout.finish(**arguments)
        assert described(keeping, rollout) == ("open", None)


def test_the_feed_is_in_the_order_of_finishing_and_can_be_resumed(client):
    group = uuid4().hex
    with client.episode(group=group) as second, client.episode(group=group) as first, client.episode():
        first.finish(1, rewards={"tests": 2}, roles=())
        second.finish(0, roles=())
    one, two = client.feed(group=group, wait=0)
    assert (one.id, one.group, one.reward, one.rewards, two.id) == (first.id, group, 1, {"tests": 2}, second.id)
    assert list(client.feed(one.cursor, group=group, wait=0.01)) == [two]


def test_the_feed_waits_and_outlasts_an_outage(connect, proxy, plain):
    group, proxy.faults = uuid4().hex, [503, 502]

    def finish_later():
        eventually(lambda: len(proxy.paths) >= 3)
        with plain.episode(group=group) as rollout:
            return rollout.id

    with ThreadPoolExecutor() as pool:
        finished = pool.submit(finish_later)
        assert next(connect(proxy.url).feed(group=group)).id == finished.result()


def test_a_pause_goes_on_with_its_version_unless_its_block_fails(client, keeping, chat):
    def is_paused():
        return keeping.http.get("/health").json()["paused"]

    with pytest.raises(OSError, match="stays paused"), client.paused(1):
        raise OSError("the disk is full")
    assert is_paused()
    with client.paused(2):
        assert is_paused()
    with client.episode() as rollout:
        chat(rollout)
        (sample,) = rollout.finish()
    assert set(sample.weight_version[sample.loss_mask]) == {"2"} and not is_paused()


def test_an_update_names_a_relative_folder_in_full_and_gives_its_version(client, scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run/step-1").mkdir(parents=True)
    (tmp_path / "latest").symlink_to("run/step-1")
    versions = [client.update_weights("latest/../step-1"), client.update_weights("maker/model", 2)]
    sent = [(update["model_path"], update["weight_version"]) for update in scripted.updates[-2:]]
    assert sent == [(f"{tmp_path}/latest/../step-1", versions[0]), ("maker/model", "2")] and versions[1] == "2"
