"""Agents' real harnesses, through a tool loop over a scripted engine."""

import pytest

from support import harnesses
from support.engine import Engine, Script
from support.episodes import Rollout, answering
from support.harness_episode import calling
from support.processes import serving


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder) as engine:
        engine.context = 200_000  # Codex's prompt is long, and this vocabulary small
        yield engine


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    with serving("--backend", engine.url, "--episodes", tmp_path_factory.mktemp("store") / "episodes.db") as server:
        yield server


@pytest.fixture
def rollout(server, engine, tokens):
    return Rollout(server.http, engine, tokens)


def last_prompt(server, engine):
    return server.post("/detokenize", tokens=engine.requests[-1]["input_ids"]).json()["text"]


def play(engine, tokens, turns):
    engine.play(*(Script(tokens(turn), step=8) for turn in turns))


def check_one_sample(rollout, turns):
    prompts = [request["input_ids"] for request in rollout.engine.requests]
    rollout.generations = list(zip(prompts, map(rollout.tokens, turns), strict=True))
    assert rollout.shape() == [(len(turns),)]


LOOP = [calling("run", cmd="ls"), calling("run", cmd="pwd"), answering("Done.")]
QUESTIONS = ["Look around.", "And now?"]
SDKS = [
    *(("anthropic_sdk", mode) for mode in ("whole", "streamed")),
    *(("agents_sdk", mode) for mode in ("responses", "streamed", "chat")),
]


@pytest.mark.parametrize(("name", "mode"), SDKS)
def test_an_sdk_runs_a_tool_loop(server, engine, tokens, tmp_path, name, mode):
    play(engine, tokens, LOOP)
    assert harnesses.python_harness(name, mode, server.url, QUESTIONS[:1], tmp_path) == ["Done."]
    prompt = last_prompt(server, engine)
    assert len(engine.requests) == 3 and "result of ls" in prompt and "result of pwd" in prompt


@pytest.mark.parametrize(
    ("name", "mode"),
    [*SDKS, ("agents_sdk", "stateful"), *(("langchain_agent", mode) for mode in ("chat", "streamed", "responses"))],
)
def test_an_sdk_gives_one_sample(server, engine, tokens, rollout, tmp_path, name, mode):
    play(engine, tokens, turns := [*LOOP, answering("Nothing.")])
    assert harnesses.python_harness(name, mode, server.url + rollout.url, QUESTIONS, tmp_path) == ["Done.", "Nothing."]
    check_one_sample(rollout, turns)


CODEX_LOOP = [calling("exec_command", cmd="echo $((6 * 7))th"), calling("goals__get_goal"), answering("Done.")]


def codex_with_a_model_named(base, home):
    """It then offers other tools than for its default model."""
    before, provider, after = harnesses.section("Codex").partition("model_provider =")
    assert provider
    return harnesses.follow(f'{before}model = "any"\n{provider}{after}', base, home)


def test_codex_runs_a_command_and_a_tool_of_a_namespace(server, engine, tokens, tmp_path):
    play(engine, tokens, [*CODEX_LOOP, answering("Nothing.")])
    assert codex_with_a_model_named(server.url, tmp_path) == "Done.\nNothing."
    first, second = last_prompt(server, engine).split("<|im_start|>tool\n")[1:]
    assert len(engine.requests) == 4 and "42th" in first and '"goal":null' in second
    assert (
        "I  need goals__get_goal" in server.post("/detokenize", tokens=engine.requests[2]["input_ids"]).json()["text"]
    )


def test_codex_gives_one_sample(server, engine, tokens, rollout, tmp_path):
    play(engine, tokens, turns := [*CODEX_LOOP, answering("Nothing.")])
    assert codex_with_a_model_named(server.url + rollout.url, tmp_path) == "Done.\nNothing."
    check_one_sample(rollout, turns)


def test_mini_swe_agent_gives_one_sample(server, engine, tokens, rollout, tmp_path):
    submitting = calling("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    turns = [calling("bash", command="echo $((6 * 7))th"), calling("bash", command="pwd"), submitting, submitting]
    play(engine, tokens, turns)
    harnesses.mini_swe_agent(server.url + rollout.url, QUESTIONS, tmp_path)
    check_one_sample(rollout, turns)
    assert "42th" in last_prompt(server, engine) and "And now?" in last_prompt(server, engine)
