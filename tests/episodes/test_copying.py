"""`tokenkeep episodes --copy-to`. With `--postgres`, stores go from a file to a database and back."""

import json

import pytest

from support.engine import Engine, Script
from support.episodes import DATA, copy_of, episodes_in
from support.frontend import in_this_process
from support.processes import run


@pytest.mark.parametrize("name", ["format-1-columns", "format-2"])
def test_a_store_is_the_same_there_and_back(name, own_store, tmp_path):
    path, back = copy_of(name, tmp_path), tmp_path / "back"
    for source, target in (path, own_store), (own_store, back):
        assert "Copied" in run("episodes", source, "--copy-to", target).stdout
    assert episodes_in(path) == episodes_in(own_store) == episodes_in(back) != []
    shown = {run("inspect", each, "--episode", episodes_in(path)[0]["id"]).stdout for each in (path, own_store)}
    assert len(shown) == 1 and shown != {""}


def test_the_run_goes_on_in_the_copy(own_store, tmp_path):
    run("episodes", copy_of("format-1", tmp_path), "--copy-to", own_store)
    with Engine(DATA / "model") as engine, in_this_process(engine, own_store) as (http, _):
        engine.play(Script([1], "length"))
        body = json.loads((DATA / "episodes/next-request.json").read_text())
        for name in "open", "new":
            http.post(f"/episodes/{name}/v1/chat/completions", json=body).raise_for_status()
        assert [len(sample["turns"]) for sample in http.post("/episodes/open/finish").json()["samples"]] == [3]
        feed = http.get("/episodes", params={"cursor": 0}).json()["data"]
    assert [(each["id"], each["cursor"]) for each in feed] == [("rewarded", 1), ("open", 2)]


def test_a_store_that_has_episodes_is_not_copied_to(own_store, tmp_path):
    run("episodes", copy_of("format-1", tmp_path), "--copy-to", own_store)
    before = episodes_in(own_store)
    for source in copy_of("format-2", tmp_path), own_store:
        result = run("episodes", source, "--copy-to", own_store)
        assert result.returncode == 2 and "has episodes already" in result.stderr
    assert episodes_in(own_store) == before
