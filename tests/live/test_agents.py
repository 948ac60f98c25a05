"""Agents at their own defaults, set up by the very lines of docs/reference/harnesses.md, over a scripted engine.

`tests/live/run-harnesses` runs all of these. `tests/live/run` leaves out those marked `more_harnesses`.
"""

import re

import pytest
from tokenizers import Tokenizer

from live.conftest import GRANITE
from support import models
from support.browser import chromium, screens, visit
from support.episode_page import check_page
from support.episodes import answering
from support.harness_episode import NEXT, calling, episode_in, warnings_of
from support.harnesses import follow, section
from support.processes import run
from support.vision import png

__all__ = ["chromium", "visit"]

more = pytest.mark.more_harnesses
SUM = "echo $((6 * 7))th"
ENDING = [answering("Done."), answering("Nothing.")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a real vocabulary, so that a harness's prompt is as long as it is in use."""
    return models.with_vocabulary(tmp_path_factory.mktemp("model"), Tokenizer.from_pretrained(GRANITE))


@pytest.fixture
def episode(folder, tmp_path):
    with episode_in(tmp_path, folder, context=262_144) as episode:
        yield episode


@pytest.fixture
def short_episode(folder, tmp_path):
    with episode_in(tmp_path, folder, context=32_768) as episode:
        yield episode


@pytest.fixture
def menu(episode):
    path = episode.project / "menu.txt"
    path.write_text("tea\n")
    return path


def in_order(turns):
    """A model that gives these outputs, and a title when opencode wants one. Then it only says that it is done."""
    left = list(turns)

    def model(prompt):
        if "You are a title generator" in prompt:
            return answering("Shop work")
        if left:
            return left.pop(0)
        return answering("Nothing." if NEXT in prompt else "Done.")

    return model


def check_one_line(episode, name, turns, *, rewritten, beside=()):
    """Returns the text of the one `main` sample, which has all `turns` as they were written."""
    episode.play(section(name), in_order(turns))
    assert episode.errors == []
    assert episode.roles() == ["main", *beside]
    main = episode.sample("main")
    text = episode.decode(main["input_ids"])
    assert len(main["turns"]) == len(turns)
    assert [turn for turn in turns if turn not in text] == []
    assert warnings_of(main).count("call_rewritten") == rewritten
    assert NEXT in text and "Nothing." in episode.printed
    return text


def editing(path, old, new):
    """Claude Code sends this back with `replace_all`, a default of its schema."""
    return calling("Edit", file_path=str(path), old_string=old, new_string=new)


def test_claude_code_drops_a_cd_and_fills_in_a_default(episode, menu):
    turns = [
        calling("Bash", command=f"cd {episode.project} && {SUM}"),
        calling("Read", file_path=str(menu)),
        editing(menu, "tea", "coffee"),
        *ENDING,
    ]
    assert "42th" in check_one_line(episode, "Claude Code", turns, rewritten=2)
    assert menu.read_text() == "coffee\n"


def test_an_empty_reply_that_claude_code_throws_away_is_discarded(episode):
    episode.play(section("Claude Code"), in_order([calling("Bash", command=SUM), answering(""), *ENDING]))
    assert episode.errors == []
    assert episode.roles() == ["discarded", "main"]
    main = episode.sample("main")
    assert len(main["turns"]) == 3 and all(main["loss_mask"][turn["tokens"][0]] for turn in main["turns"])


def in_codex(command):
    """For its default model, Codex offers its shell inside a tool that takes JavaScript."""
    return calling("exec", input=f"text((await tools.exec_command({{cmd: '{command}'}})).output)")


def test_codex_with_no_model_named(episode):
    assert not re.search(r"^model =|--model", section("Codex"), re.MULTILINE)
    turns = [in_codex(SUM), calling("collaboration__list_agents"), *ENDING]
    text = check_one_line(episode, "Codex", turns, rewritten=0)
    assert "42th" in text and '"agent_status":"running"' in text
    assert "hint_not_followed" in warnings_of(episode.sample("main"))


def test_codex_spawns_an_agent(episode):
    spawning = calling("collaboration__spawn_agent", task_name="counter", message="Count the jars.")
    parent = in_order([spawning, calling("collaboration__wait_agent", timeout_ms=120_000)])

    def model(prompt):
        if "Count the jars." in prompt.partition("Task name: /root/counter\nSender: /root\n")[2]:
            return answering("Seven jars.")
        return parent(prompt)

    episode.play(section("Codex"), model)
    assert episode.errors == []
    assert episode.roles() == ["main", "subagent"]
    assert "Seven jars." in episode.decode(episode.sample("main")["input_ids"])


def test_opencode_mends_names_and_asks_for_a_title(episode):
    turns = [calling("Bash", command=SUM, description="Multiply"), calling("no_such_tool", x=1), *ENDING]
    assert "42th" in check_one_line(episode, "opencode", turns, rewritten=2, beside=["side"])
    assert "Shop work" in episode.decode(episode.sample("side")["input_ids"])


def test_opencodes_task_is_a_subagent(episode):
    delegating = calling("task", description="Multiply", prompt="Work it out.", subagent_type="general")
    turns = [delegating, calling("bash", command=SUM, description="Multiply"), answering("It is 42."), *ENDING]
    episode.play(section("opencode"), in_order(turns))
    assert episode.errors == []
    assert episode.roles() == ["main", "side", "subagent"]
    assert [len(episode.sample(role)["turns"]) for role in ("main", "subagent")] == [3, 2]


@more
def test_kimi_code(episode, menu):
    turns = [calling("Bash", command=SUM), calling("Read", path=str(menu)), *ENDING]
    assert "42th" in check_one_line(episode, "Kimi Code", turns, rewritten=0)


@more
def test_vercels_sdk_sends_references_and_fills_in_a_default(episode):
    turns = [calling("add", a=41), calling("add", a=1000, b=234), *ENDING]
    text = check_one_line(episode, "Vercel's AI SDK", turns, rewritten=1)
    assert "tool\n42<" in text and "tool\n1234<" in text


@more
def test_vercels_sdk_outside_an_episode(episode):
    lines = section("Vercel's AI SDK")
    option = re.search(r"`(providerOptions: .*?)`", lines)[1]
    episode.answer_with(in_order([calling("add", a=41), answering("Done."), answering("Nothing.")]))
    printed = follow(lines.replace("{ model, ", f"{{ model, {option}, "), episode.server.url, episode.home)
    assert printed == "Done.\nNothing." and "tool\n42<" in episode.prompts[-1]


@more
def test_openhands_mends_a_name_and_a_list(episode, menu):
    turns = [
        calling("bash", command=SUM),
        calling("file_editor", command="view", path=str(menu), view_range="[1, 1]"),
        calling("finish", message="Done."),
        answering("Nothing."),
    ]
    assert "42th" in check_one_line(episode, "OpenHands", turns, rewritten=2)


@more
def test_pi_empties_arguments_that_are_not_json(episode):
    broken = '<tool_call>\n{"name":"bash","arguments":{"command":ls}}\n</tool_call><|im_end|>'
    turns = [calling("bash", command=SUM), broken, *ENDING]
    assert "42th" in check_one_line(episode, "pi", turns, rewritten=1)


@more
def test_smolagents_puts_its_stop_string_back(episode):
    programs = "print(f'{6 * 7}th')", "final_answer('Done.')", "final_answer('Nothing.')"
    turns = [f"<think>\nso\n</think>\n\nThought: on.\n<code>\n{program}\n</code>" for program in programs]
    assert "42th" in check_one_line(episode, "smolagents", turns, rewritten=0)


@more
def test_smolagents_tool_calling_agent_branches_at_every_turn(episode):
    turns = [calling("final_answer", answer=answer) for answer in ("Done.", "Nothing.")]
    episode.play(section("smolagents").replace("CodeAgent", "ToolCallingAgent"), in_order(turns))
    assert episode.errors == [] and "Nothing." in episode.printed
    assert [len(sample["turns"]) for sample in episode.samples] == [1, 1]
    assert episode.samples[1]["branch"]["reason"] == "history_changed"


@more
def test_aider_branches_at_every_turn(episode, menu):
    lines = section("Aider").replace("--yes-always", "--yes-always --no-git menu.txt")
    episode.play(lines, in_order([answering("menu.txt\n```\ncoffee\n```"), answering("Nothing.")]))
    assert episode.errors == [] and menu.read_text() == "coffee\n"
    assert [len(sample["turns"]) for sample in episode.samples] == [1, 1]
    assert episode.samples[1]["branch"]["reason"] == "history_changed"


def test_claude_code_does_forty_turns_in_one_sample(episode, tmp_path, visit):
    shelves = [episode.project / f"shelf_{number}.py" for number in range(12)]
    chart = episode.project / "chart.png"
    chart.write_bytes(png(64))
    edits = []
    for number, shelf in enumerate(shelves):
        shelf.write_text("".join(f"price_{line} = {line * number}  # in cents\n" for line in range(100)))
        edits += [
            calling("Read", file_path=str(shelf)),
            editing(shelf, "price_7 =", "cost_7 ="),
            calling("Bash", command=f"cd {episode.project} && grep -c cost {shelf.name}"),
        ]
    searching = [calling("ToolSearch", query="select:CronList"), calling("CronList")]
    delegating = [
        calling("Agent", description="Count", prompt="Count the shelves.", run_in_background=False),
        calling("Bash", command="ls"),
        answering("Twelve shelves."),
    ]
    looking = calling("Read", file_path=str(chart))
    turns = [*edits[:9], *searching, *edits[9:18], looking, *edits[18:27], *delegating, *edits[27:], *ENDING]
    episode.play(section("Claude Code"), in_order(turns))

    assert episode.errors == []
    assert episode.roles() == ["main", "subagent"]
    main, subagent = episode.sample("main"), episode.sample("subagent")
    assert (len(main["turns"]), len(subagent["turns"])) == (42, 2)
    assert len(main["input_ids"]) + len(subagent["input_ids"]) <= 1.5 * len(main["input_ids"])
    assert all("cost_7 =" in shelf.read_text() for shelf in shelves)
    assert "image_not_shown" in warnings_of(main) and "unknown_tool" not in warnings_of(main)
    before, _, after = episode.decode(main["input_ids"]).partition(searching[0])
    assert "List all cron jobs" in after and "List all cron jobs" not in before
    assert "Twelve shelves." in after

    shown = run("inspect", tmp_path / "episodes.db", "--episode", "sh", "--html", tmp_path / "page.html").stdout
    assert shown.count("The harness rewrote the call") == warnings_of(main).count("call_rewritten") == 24
    assert "Why sample 1 branched" in shown and "Another agent sent this request." in shown
    for scheme in "light", "dark":
        page = visit(tmp_path / "page.html", scheme)
        check_page(page, turns=44)
        assert screens(page) < 40


def with_its_setting(name):
    """A harness's lines, with what the manual adds to them for a short context."""
    places = {"Codex": ("```toml live\n", "{}\n"), "opencode": ('"any": {', "{}")}
    if name not in places:
        return section(name)
    setting = re.search(rf"^- {name} .*`(.+?)`", section("A short context"), re.MULTILINE)[1]
    after, form = places[name]
    return section(name).replace(after, after + form.format(setting))


SHELLS = {
    "Claude Code": lambda command: calling("Bash", command=command),
    "Codex": in_codex,
    "opencode": lambda command: calling("bash", command=command, description="Read"),
    "OpenHands": lambda command: calling("terminal", command=command),
}


@pytest.mark.parametrize(
    ("name", "asking"),
    [
        ("Claude Code", "detailed summary of the conversation"),
        ("Codex", "CONTEXT CHECKPOINT COMPACTION"),
        ("opencode", "You are a context summarization agent"),
        pytest.param("OpenHands", "context-aware state summary", marks=more),
    ],
)
def test_a_harness_compacts_and_finishes(short_episode, name, asking):
    """The shelves come to 36,000 tokens, and a summary to 1,500, as a real model's may."""
    episode, shelves, summaries = short_episode, range(12), []
    for shelf in shelves:
        lines = (f"Shelf {shelf} has {count} jars of tea, and they were all counted today.\n" for count in range(170))
        (episode.project / f"shelf_{shelf}.txt").write_text("".join(lines))
    working = in_order(SHELLS[name](f"cat shelf_{shelf}.txt") for shelf in shelves)

    def model(prompt):
        if asking not in prompt:
            return working(prompt)
        summaries.append(f"Here ends summary {len(summaries)}.")
        return answering(f"<summary>{'Some shelves were read. ' * 300}{summaries[-1]}</summary>")

    episode.play(with_its_setting(name), model)
    assert "Nothing." in episode.printed
    assert summaries and summaries[-1] in episode.prompts[-1]
    assert any("Shelf 11 has 169" in prompt for prompt in episode.prompts)
    assert {error["code"] for error in episode.errors} <= {"context_length_exceeded"}
