"""Groups, named rewards, and following episodes as they finish."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from support.episodes import HELLO, answering
from support.frontend import in_this_process
from support.processes import eventually, run


def listed(http, **query):
    return http.get("/episodes", params=query).raise_for_status().json()


def ids(page):
    return [each["id"] for each in page["data"]]


def opened(http, count, **settings):
    return [http.post("/episodes", json=settings).json()["id"] for _ in range(count)]


def test_the_list_has_filters(keeping):
    http, group = keeping.http, f"tea 🍵 & 'co' {uuid4()}"
    mine, _ = sorted(opened(http, 3, group=group)), opened(http, 1, group="other")
    http.post(f"/episodes/{mine[1]}/finish")
    assert ids(listed(http, group=group)) == mine
    assert ids(listed(http, group=group, status="open")) == [mine[0], mine[2]]
    assert ids(listed(http, group=group, status="finished")) == [mine[1]]
    assert ids(listed(http, group=group, after=mine[0], limit=1)) == [mine[1]]


def test_the_feed_has_each_episode_once_in_the_order_that_they_finish(keeping):
    http, group = keeping.http, uuid4().hex
    first, second, third = opened(http, 3, group=group)
    for each in third, first, third:
        http.post(f"/episodes/{each}/finish", json={"reward": 1})
    page = listed(http, group=group, cursor=0, limit=1)
    assert (ids(page), page["has_more"]) == ([third], True)
    http.delete(f"/episodes/{third}")
    page = listed(http, group=group, cursor=page["cursor"])
    assert ids(page) == [first]
    assert listed(http, group=group, cursor=page["cursor"], wait=0.1) == page | {"data": [], "last_id": None}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(listed, http, group=group, cursor=page["cursor"], wait=60)
        http.post(f"/episodes/{second}/finish")
        assert ids(waiting.result()) == [second]


def test_the_feed_misses_none_of_those_that_finish_at_once_on_two_servers(keeping, engine, store):
    group, seen, cursor = uuid4().hex, [], 0
    with in_this_process(engine, store) as (other, _), ThreadPoolExecutor(8) as pool:
        wanted = opened(other, 60, group=group)
        for number, each in enumerate(wanted):
            pool.submit((keeping.http, other)[number % 2].post, f"/episodes/{each}/finish")
        while len(seen) < len(wanted):
            page = eventually(lambda at=cursor: listed(other, group=group, cursor=at)["data"], 20)
            seen, cursor = seen + [each["id"] for each in page], page[-1]["cursor"]
    assert sorted(seen) == sorted(wanted)


def test_named_rewards_add_up_and_are_exported(rollout, store, tmp_path):
    rollout.put(group="g")
    rollout.turn(HELLO, answering("Hi."))
    rollout.finish(reward=1, rewards={"tests": 1, "style": 0.5})
    episode = rollout.finish(rewards={"style": 0.1, "length": -2}).json()
    assert (episode["reward"], episode["rewards"]) == (1, {"tests": 1, "style": 0.1, "length": -2})
    run("episodes", store, "--export", tmp_path / "rows")
    rows = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    (row,) = (row for row in rows if row["episode_id"] == rollout.id)
    assert (row["group"], json.loads(row["rewards"]), row["limit"]) == ("g", episode["rewards"], "")


@pytest.mark.parametrize("rewards", [{"a": "good"}, {"a": None}, {"a": "nan"}, [1]])
def test_a_named_reward_is_a_number(rollout, rewards):
    rollout.put()
    response = rollout.finish(rewards=rewards)
    assert response.status_code == 400 and "rewards" in response.text
    assert rollout.http.get(rollout.url).json()["status"] == "open"
