"""What `tokenkeep episodes` says of a run, and which episodes its filters choose."""

import json
import re
from collections import Counter, defaultdict
from contextlib import closing
from statistics import mean
from unittest.mock import patch

import pytest
from benchmarks.runs.filling import fill

from support.engine import Script
from support.episodes import HELLO, Rollout, answering, calling, copy_of, rewritten
from support.frontend import in_this_process
from support.histories import TOOLS, say
from support.processes import run
from support.stores import sql
from tokenkeep_frontend.episodes.export import rows_of
from tokenkeep_frontend.episodes.opening import open_database, open_store
from tokenkeep_frontend.episodes.records import Selection
from tokenkeep_frontend.episodes.sql.store import SqlStore
from tokenkeep_frontend.inspection.run.entries import read_run
from tokenkeep_frontend.inspection.words import counted, percent


@pytest.fixture(scope="module")
def played(new_store, engine, tokens):
    """A run through a real server. Each episode is named for what happens in it."""
    store = new_store()
    with in_this_process(engine, store) as (http, _):

        def begin(name, version, group=None, end="stop", **settings):
            rollout = Rollout(http, engine, tokens, name)
            rollout.put(group=group, **settings).raise_for_status()
            engine.play(Script(tokens(answering("Hi.")), end, version=version))
            rollout.send(HELLO).raise_for_status()
            return rollout

        stale = begin("stale", "v1", "mixed")
        begin("open", "v1")

        branched = Rollout(http, engine, tokens, "branched")
        branched.put(group="mixed").raise_for_status()
        history = rewritten(branched.turn(HELLO, calling("cd a && ls")), 1, arguments='{"cmd": "ls"}')
        branched.turn(history, answering("Done."), n=2)
        branched.turn([say("user", "Write a title.")], answering("Files"), tools=[])
        branched.turn([say("user", "Search.")], answering("No."), tools=TOOLS[:1], headers={"x-tokenkeep-agent": "a"})
        branched.finish(reward=1, rewards={"tests": 0.25}).raise_for_status()

        begin("cut", "v10", "equal", end="length").finish(reward=0).raise_for_status()
        failed = begin("failed", "v2", "equal", limits={"turns": 1})
        assert failed.send([say("user", "More.")]).status_code == 410
        failed.finish(reward=0).raise_for_status()
        stale.finish(reward=-0.5, rewards={"tests": 0.75}).raise_for_status()
        Rollout(http, engine, tokens, "empty").put().raise_for_status()
    return store


@pytest.fixture(scope="module")
def made_up(new_store):
    """It has more episodes than one page of the store's summaries."""
    store = new_store()
    fill(str(store), 450, tokens=5)
    return store


@pytest.fixture
def in_format_2(tmp_path):
    return copy_of("format-2", tmp_path)


@pytest.fixture
def in_format_1(tmp_path):
    return copy_of("format-1", tmp_path)


def output(store, *flags):
    result = run("episodes", store, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def facts(store, *flags):
    """The overview's texts by their topics. A marked topic begins with "!"."""
    overview = re.sub(r"\n {12}", " ", output(store, *flags).partition("\n\n")[0])
    return {(line[0] + line[2:12]).strip(): line[12:] for line in overview.splitlines()[1:]}


def table(store, *flags):
    _, _, *rows, _ = output(store, *flags).partition("\n\n")[2].splitlines()
    return [re.split("  +", row.strip()) for row in rows]


def listed(store, *flags):
    return [json.loads(line) for line in output(store, "--json", *flags).splitlines()]


def exported(store, folder, *flags):
    output(store, "--export", folder / "rows", *flags)
    rows = map(json.loads, (folder / "rows").read_text().splitlines())
    return [row | json.loads(row["tokenkeep"]) for row in rows]


def counts(text):
    """From "in 2 episodes (9%): 3 resampled, 1 tools_changed"."""
    found = re.findall(r"(\d[\d,]*) ([\w.]+)", text.partition(": ")[2])
    return {name: int(count.replace(",", "")) for count, name in found}


def test_the_overview_of_a_run(played):
    shown = facts(played)
    assert shown.pop("Episodes").startswith("4 finished, 2 open; 1 without a turn; last change 20")
    del shown["Tokens"]  # the export checks these
    assert shown == {
        "Reward": "mean 0.125, lowest -0.5, highest 1",
        "By name": "mean tests 0.5",
        "Groups": "2; all rewards are equal in 1 (50%)",
        "Samples": "8 (1.33 per episode, at most 4): 6 main, 1 side, 1 subagent",
        "Branches": "in 1 episode (17%): 2 tools_changed, 1 resampled",
        "!Cuts": "in 2 episodes (33%): 1 length, 1 limits.turns",
        "!Warnings": "in 1 episode (17%): 2 call_rewritten",
        "!Errors": "in 1 episode (17%): 1 episode_limit",
        "Versions": "3, from v1 to v2",
        "!Lag": "none in 3 episodes, 2 or more in 2 episodes; at most 2",
    }


@pytest.mark.usefixtures("new_store")
@pytest.mark.parametrize(
    ("name", "flags"),
    [("played", []), ("made_up", []), ("made_up", ["--without", "errors"]), ("in_format_2", []), ("in_format_1", [])],
)
def test_the_figures_are_those_of_the_export(request, name, flags, tmp_path):
    store = request.getfixturevalue(name)
    shown = {topic.lstrip("!"): text for topic, text in facts(store, *flags).items()}
    rows = exported(store, tmp_path, *flags)
    episodes = {row["episode_id"]: row for row in rows}.values()
    # Samples share turns, and each turn is trained in one of them.
    turns = [turn for row in rows for turn in row["turns"] if any(row["loss_mask"][slice(*turn["tokens"])])]

    lengths, trained = [len(row["input_ids"]) for row in rows], sum(sum(row["loss_mask"]) for row in rows)
    share = f"{trained:,} ({trained / sum(lengths):.0%})"
    assert shown["Tokens"] == f"{sum(lengths):,}, of which {share} are trained; longest sample {max(lengths):,}"
    assert counts(shown["Samples"]) == Counter(row["role"] for row in rows)
    assert counts(shown["Branches"]) == Counter(row["branch"]["reason"] for row in rows if row["branch"])
    assert counts(shown["Warnings"]) == Counter(each["code"] for turn in turns for each in turn["warnings"])
    assert counts(shown["Errors"]) == Counter(error["code"] for row in episodes for error in row["errors"])
    cuts = ["length" for turn in turns if turn["finish_reason"] == "length"]
    assert counts(shown["Cuts"]) == Counter(cuts + [f"limits.{row['limit']}" for row in episodes if row["limit"]])
    rewards = [row["reward"] for row in episodes if row["reward"] is not None]
    spread = rewards and f"mean {mean(rewards):.4g}, lowest {min(rewards):g}, highest {max(rewards):g}"
    assert shown["Reward"] == (spread or "none")

    roles = defaultdict(Counter)
    for row in rows:
        roles[row["episode_id"]][row["role"]] += 1
    assert {each["id"]: each["roles"] for each in listed(store, *flags) if each["turns"]} == roles


def test_groups_with_equal_rewards_are_those_of_the_list(made_up):
    groups = defaultdict(list)
    for each in listed(made_up, "--has", "reward"):
        groups[each["group"]].append(each["reward"])
    equal = {group for group, rewards in groups.items() if len(rewards) > 1 and len(set(rewards)) == 1}
    assert equal and f"all rewards are equal in {len(equal)} " in facts(made_up)["Groups"]
    assert {each["group"] for each in listed(made_up, "--has", "equal_rewards")} == equal


def test_a_filter_on_rewards_does_not_make_a_groups_rewards_equal(made_up):
    chosen = {each["group"] for each in listed(made_up, "--min-reward", "1")}
    unequal = {each["group"] for each in listed(made_up, "--max-reward", "0")}
    shown = facts(made_up, "--min-reward", "1")["Groups"]
    assert shown.startswith(f"{len(chosen)}; all rewards are equal in {len(chosen - unequal)} (")


def test_a_run_without_faults_still_names_its_episodes(tmp_path):
    assert [row[0] for row in table(copy_of("format-1-columns", tmp_path))] == ["columns"]


def test_the_overview_fits_a_screen(made_up):
    assert len(output(made_up).splitlines()) <= 24


def test_the_worst_episodes_say_why(played):
    assert [(row[0], row[-1]) for row in table(played)] == [
        ("failed", "errors: 1 episode_limit; cuts: 1 limits.turns"),
        ("branched", "branches: 2 tools_changed, 1 resampled; warnings: 2 call_rewritten"),
        ("cut", "cuts: 1 length"),
        ("open", "2 versions behind"),
        ("stale", "low reward; 2 versions behind"),
    ]


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("--status open", "empty open"),
        ("--group equal", "cut failed"),
        ("--min-reward 0", "branched cut failed"),
        ("--min-reward -1 --max-reward 0", "cut failed stale"),
        ("--max-lag 1", "branched cut empty failed"),
        ("--has equal_rewards", "cut failed"),
        ("--has cuts --without errors", "cut"),
        ("--has warnings --has resampled", "branched"),
        ("--has call_rewritten", "branched"),
        ("--has error:episode_limit", "failed"),
        ("--without reward", "empty open"),
        ("--sort reward", "stale cut failed branched empty open"),
        ("--sort -reward", "branched cut failed stale empty open"),
        ("--sort time --limit 2", "stale open"),
        ("--sort -samples --status finished --limit 1", "branched"),
    ],
)
def test_the_same_flags_choose_for_the_list_the_json_and_the_export(played, flags, chosen, tmp_path):
    flags, chosen = flags.split(), chosen.split()
    assert [row[0] for row in table(played, *flags)] == [each["id"] for each in listed(played, *flags)] == chosen
    assert {row["episode_id"] for row in exported(played, tmp_path, *flags)} == set(chosen) - {"empty"}


def test_an_export_leaves_out_a_new_episode_that_has_taken_a_chosen_ones_id(rollout, store):
    rollout.turn(HELLO, answering("Hi."))
    with closing(open_store(str(store), writable=False)) as reading:
        chosen = reading.page(Selection(id_prefix=rollout.id))
        assert len(list(rows_of(reading, chosen))) == 1
        rollout.http.delete(rollout.url).raise_for_status()
        rollout.put().raise_for_status()
        rollout.turn(HELLO, answering("Hi."))
        assert list(rows_of(reading, chosen)) == []


def test_json_has_every_episode_with_the_released_keys(made_up):
    found = listed(made_up)
    assert [each["id"] for each in found] == sorted(name for (name,) in sql(made_up, "SELECT id FROM episodes"))
    keys = "id status group reward rewards limit metadata turns sampled_tokens roles agents branches errors"
    assert {" ".join(each) for each in found} == {keys}


def test_no_query_is_made_for_each_episode(made_up):
    with (
        closing(open_database(str(made_up), writable=False)) as database,
        patch.object(database, "read", wraps=database.read) as read,
    ):
        assert len(read_run(SqlStore(database)).entries) == 450
    assert read.call_count <= 4


def test_an_empty_store_and_an_empty_choice_say_so(played, own_store, tmp_path):
    open_database(str(own_store), writable=True).close()
    assert output(own_store) == "There are no episodes yet.\n" and listed(own_store) == []
    assert output(played, "--group", "none") == "No episode matches.\n"
    output(played, "--group", "none", "--html", tmp_path / "page")
    assert "No episode matches." in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--has histroy_changed", "did you mean history_changed?"),
        ("--without engine_unavailable", "error:CODE"),
        ("--sort size", "cannot sort by size: give one of id, time"),
        ("--limit 0", "--limit"),
        ("--json --html page", "only one of"),
        ("--copy-to other --status open", "takes no filter"),
        ("--html nowhere/page", "cannot write nowhere/page"),
        ("--export nowhere/rows", "cannot write nowhere/rows"),
    ],
)
def test_bad_flags_are_refused_with_the_cause(played, flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("episodes", played, *flags.split())
    assert result.returncode == 2 and words in result.stderr and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("reward", [0.0, 5e-324, 9.9e307])
def test_any_reward_can_be_shown_and_plotted(own_store, reward, tmp_path):
    fill(str(own_store), 120, tokens=1)
    sql(
        own_store,
        "UPDATE episodes SET reward = CAST(:reward AS FLOAT) * (1 - 2 * (key & 1)) RETURNING 1",
        reward=reward,
    )
    assert facts(own_store)["Reward"].startswith("mean 0, ")
    output(own_store, "--html", tmp_path / "page")
    assert not re.search(r"\b(nan|inf)\b", (tmp_path / "page").read_text())


def test_a_share_is_rounded_to_neither_none_nor_all():
    assert [percent(part, 1000) for part in (0, 1, 500, 999, 1000)] == ["0%", "<1%", "50%", ">99%", "100%"]


def test_rare_names_are_counted_together():
    assert counted("aaabcdefgh") == "3 a, 1 b, 1 c, 1 d, 1 e, 1 f, 2 others"
