"""Every released format opens, whole, and other files are refused."""

import json
import sqlite3
from contextlib import closing

import pytest

from support.engine import Engine, Script
from support.episodes import DATA, HELLO, ROUTES, Rollout, as_in_format_1, copy_of, episodes_in, released, trainer_of
from support.frontend import in_this_process
from support.histories import TOOLS, say
from support.processes import run, serving


@pytest.mark.parametrize("name", ["format-1", "format-1-choices", "format-1-columns"])
def test_format_1_opens_whole_and_only_a_server_changes_it(tmp_path, name):
    path, original = copy_of(name, tmp_path), (DATA / f"episodes/{name}.db").read_bytes()
    assert run("episodes", path, "--export", tmp_path / "before.jsonl").returncode == 0
    assert path.read_bytes() == original
    assert as_in_format_1(episodes_in(path)) == released(name)
    assert path.read_bytes() != original
    run("episodes", path, "--export", tmp_path / "after.jsonl")
    assert (tmp_path / "before.jsonl").read_text() == (tmp_path / "after.jsonl").read_text() != ""


def test_format_2_opens_whole(tmp_path):
    assert episodes_in(copy_of("format-2", tmp_path)) == released("format-2")


def test_a_migrated_store_has_the_schema_of_a_new_one_and_removes_all_of_an_episode(tmp_path):
    def schema_of(path):
        with trainer_of(path) as trainer:
            for episode in trainer.get("/episodes").json()["data"]:
                trainer.delete(f"/episodes/{episode['id']}").raise_for_status()
        with closing(sqlite3.connect(path)) as connection:
            for table in "prompts", "turns", "arrays", "images", "turn_images":
                assert connection.execute(f"SELECT * FROM {table}").fetchall() == []
            return sorted(connection.execute("SELECT name, tbl_name FROM sqlite_master"))

    assert schema_of(copy_of("format-1-columns", tmp_path)) == schema_of(tmp_path / "new")


def test_an_open_episode_of_format_1_goes_on(tmp_path):
    path = copy_of("format-1", tmp_path)
    with Engine(DATA / "model") as engine, serving("--backend", engine.url, "--episodes", path) as server:
        engine.play(Script([1], "length"))
        body = json.loads((DATA / "episodes/next-request.json").read_text())
        server.post("/episodes/open/v1/chat/completions", **body).raise_for_status()
        assert [len(sample["turns"]) for sample in server.http.get("/episodes/open").json()["samples"]] == [3]


@pytest.mark.parametrize("dialect", ROUTES)
def test_an_open_episode_of_format_1_goes_on_with_tools_that_are_not_in_the_order_of_their_names(tmp_path, dialect):
    with Engine(DATA / "model") as engine, in_this_process(engine, copy_of("format-1-tools", tmp_path)) as served:
        rollout, history = Rollout(served[0], engine, served[1].encode, dialect), [*HELLO, say("assistant", "tea")]
        rollout.sample(HELLO, "two", dialect, end="length", tools=TOOLS[::-1])
        for _ in range(2):
            history = rollout.turn([*history, say("user", "More")], "tea", dialect, end="length", tools=TOOLS[::-1])
        samples = rollout.http.get(rollout.url).json()["samples"]
    assert [(len(each["turns"]), each["role"]) for each in samples] == [(3, "main"), (1, "discarded")]


@pytest.mark.parametrize(
    ("name", "response_id"),
    [
        ("format-1-choices", "resp_506db44cbe0b8f27b9837ae387025112"),
        ("format-2", "resp_0a25fc7e7d1228d746c29c0a3c7fa324"),
    ],
)
def test_a_later_choice_and_a_named_response_go_on(tmp_path, name, response_id):
    history = [*HELLO, say("assistant", "two"), say("user", "More"), say("assistant", "tea"), say("user", "And")]
    path = copy_of(name, tmp_path)
    with Engine(DATA / "model") as engine, serving("--backend", engine.url, "--episodes", path) as server:
        engine.play(Script([1], "length"))
        server.post("/episodes/choices/v1/chat/completions", messages=history, chat_template_kwargs={"mood": "calm"})
        body = {"previous_response_id": response_id, "instructions": "Be brief.", "input": "More"}
        server.post("/episodes/responses/v1/responses", **body)
    shapes = [[len(sample["turns"]) for sample in episode["samples"]] for episode in episodes_in(path)]
    assert list(map(sorted, shapes[:2])) == [[1, 1, 2, 3], [2]]


def test_an_export_of_format_1_is_read_and_is_made_again_with_nothing_lost(tmp_path):
    (figures,) = json.loads(run("stats", DATA / "episodes/export-1.jsonl", "--json").stdout)["datasets"]
    run("episodes", copy_of("format-1", tmp_path), "--export", tmp_path / "rows.jsonl")
    old, new = (
        [row | {"tokenkeep": json.loads(row["tokenkeep"])} for row in map(json.loads, path.read_text().splitlines())]
        for path in (DATA / "episodes/export-1.jsonl", tmp_path / "rows.jsonl")
    )
    assert figures["done"] == 4 and as_in_format_1(new) == old


@pytest.mark.parametrize("damage", ["ids = substr(ids, 2)", "logprobs = substr(logprobs, 9)", "outcome = '{'"])
def test_a_damaged_turn_is_an_error(tmp_path, damage):
    path = copy_of("format-2", tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE turns SET {damage}")
    result = run("episodes", path, "--export", tmp_path / "rows.jsonl")
    assert result.returncode == 2 and "damaged" in result.stderr and not (tmp_path / "rows.jsonl").exists()


def write_text(path):
    path.write_text("Some notes that are long enough to be taken for a header of a hundred bytes. " * 3)


def write_other_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE mine (x)")


def write_later_format(path):
    assert episodes_in(path) == []
    with closing(sqlite3.connect(path)) as connection:
        (current,) = connection.execute("PRAGMA user_version").fetchone()
        connection.execute(f"PRAGMA user_version = {current + 1}")


@pytest.mark.parametrize("command", [["serve", "--episodes"], ["episodes"]])
@pytest.mark.parametrize(
    ("write", "words"),
    [(write_text, "not a store"), (write_other_database, "not a store"), (write_later_format, "upgrade")],
)
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, command, write, words):
    write(path := tmp_path / "file")
    before = path.read_bytes()
    result = run(*command, path)
    assert result.returncode == 2 and words in result.stderr and path.read_bytes() == before
