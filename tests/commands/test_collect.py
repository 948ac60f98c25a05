import json
import os
import random
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest

from support import models
from support.collecting import ANSWER, loaded, numbers, questions, rows_in, write
from support.engine import Engine, Script, alternatives, breaking, expert_rows, logprob, mask
from support.models import TOOLS
from support.processes import COMMAND, background, eventually, free_port, run

DATA = Path(__file__).parent.parent / "data"


@pytest.fixture
def command(engine, tokens, tmp_path):
    engine.play(Script(tokens(ANSWER)))
    return lambda *more: ["collect", "--out", tmp_path / "out", "--backend", engine.url, *more]


def test_every_shape_of_sample_gives_the_same_shape_of_row(command, engine, server, tokens, tmp_path):
    ids = tokens('<think>hm</think>tea<tool_call>{"name": "now"}</tool_call><|im_end|>')
    engine.play(Script(ids))
    question, old = {"role": "user", "content": "one"}, {"role": "assistant", "content": "dropped"}
    samples = [
        {"sample_id": "a", "id": "unused", "messages": [question, old], "tools": TOOLS},
        {
            "id": 7,
            "conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "dropped"}],
            "tools": json.dumps(TOOLS),
        },
        {"prompt": "one", "tools": [tool["function"] for tool in TOOLS]},
        {"prompt": "one", "tools": TOOLS},
        {"prompt": "one", "tools": TOOLS},
    ]
    result = run(*command(write(tmp_path / "mix.jsonl", samples), "--logprobs"))
    assert result.returncode == 0 and "First sample" in result.stderr and "5 of 5 samples done" in result.stderr
    prompt, rows = (
        server.post("/tokenize", messages=[question], tools=TOOLS).json()["tokens"],
        rows_in(tmp_path / "out/mix"),
    )
    assert sorted(row.pop("sample_id") for row in rows) == ["3", "4", "5", "7", "a"]
    for row in rows:
        assert json.loads(row.pop("tool_calls"))[0]["function"] == {"name": "now", "arguments": "{}"}
        assert json.loads(row.pop("tokenkeep"))["stop"]["kind"] == "eos"
        assert json.loads(row.pop("tools")) == TOOLS
        assert [message["content"] for message in row.pop("conversations")] == ["one", "tea"]
        assert row == {
            "labels": [-100] * len(prompt) + ids,
            "choice": 0,
            "end_reason": "complete",
            "input_ids": prompt + ids,
            "loss_mask": [0] * len(prompt) + [1] * len(ids),
            "output_ids": ids,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(ids),
            "finish_reason": "tool_calls",
            "reasoning": "hm",
            "content": "tea",
            "logprobs": [logprob(position, token) for position, token in enumerate(ids)],
        }
    assert len({request["sampling_params"]["sampling_seed"] for request in engine.requests}) == 5
    assert [path.name for path in (tmp_path / "out").rglob("*.json*")] == ["raw_responses.jsonl"]


def test_inputs_as_people_save_them_give_the_same_rows(command, tmp_path):
    samples = [{"id": number, "prompt": f"é\u2028 {number}"} for number in range(6)]
    lines = [json.dumps(sample, ensure_ascii=False) for sample in samples]
    texts = {
        "clean.jsonl": "\n".join(lines) + "\n",
        "windows.jsonl": "\ufeff\r\n" + "\r\n \r\n".join(lines),
        "array.json": json.dumps(samples),
        "pretty.json": "\ufeff" + json.dumps(samples, indent=2).replace("\n", "\r\n"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    assert run(*command(*(tmp_path / name for name in texts), "--concurrency", 1)).returncode == 0
    clean, *others = (rows_in(tmp_path / "out" / Path(name).stem) for name in texts)
    assert len(clean) == 6 and others == [clean] * 3
    assert [row["sample_id"] for row in clean] != list("012345")


def test_bad_lines_and_refused_samples_are_listed_once_and_the_run_goes_on(command, engine, tokens, tmp_path):
    lines = [
        '{"prompt": "good", "score": NaN}',
        "",
        "{torn",
        '{"text": "x"}',
        '{"prompt": "raise"}',
        '{"prompt": "Paris"}',
    ]
    (source := tmp_path / "mixed.jsonl").write_text("\n".join(lines))
    engine.play(
        lambda request: Script([], "400") if tokens("Paris")[0] in request["input_ids"] else Script(tokens(ANSWER))
    )
    first, again = run(*command(source)), run(*command(source))
    assert (first.returncode, again.returncode, len(engine.requests), numbers(tmp_path / "out/mixed")) == (1, 1, 2, [1])
    assert f"{source}, line 4: no column is known to hold a prompt" in first.stderr
    refused = map(json.loads, (tmp_path / "out/mixed/.refused.log").read_text().splitlines())
    assert sorted(refusal["line"] for refusal in refused) == [3, 4, 5, 6]


def test_kills_at_random_points_leave_every_sample_once(command, engine, tokens, tmp_path):
    engine.play(Script(tokens(ANSWER), pause=0.003))
    arguments, folder, chance = (
        command(questions(tmp_path / "q.jsonl", 400), "--concurrency", 4),
        tmp_path / "out/q",
        random.Random(0),
    )
    for number in signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        goal = len(rows_in(folder)) + chance.randint(1, 60)
        with background([*COMMAND, *arguments]) as process:
            eventually(lambda goal=goal: len(rows_in(folder)) >= goal)
            process.send_signal(number)
            assert process.wait(60) == (130 if number == signal.SIGINT else -9) and "Traceback" not in process.log()
        with (folder / "raw_responses.jsonl").open("r+b") as file:  # and tear the last line
            file.truncate(file.seek(0, 2) - chance.randint(1, 50))
    assert run(*arguments).returncode == 0
    assert numbers(folder) == list(range(1, 401))


def test_a_full_disk_stops_the_run_and_loses_nothing(command, tmp_path):
    arguments = command(questions(tmp_path / "q.jsonl", 50))
    full = run(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert full.returncode == 2 and "File too large. The same command resumes" in full.stderr
    assert 0 < len(rows_in(tmp_path / "out/q")) < 50
    assert run(*arguments).returncode == 0 and numbers(tmp_path / "out/q") == list(range(1, 51))


def test_an_engines_restart_is_waited_out_and_a_second_writer_is_refused(folder, tokens, tmp_path):
    engine, out = Engine(folder, port=free_port()), tmp_path / "out/q"
    arguments = [
        "collect",
        questions(tmp_path / "q.jsonl", 100),
        "--out",
        out.parent,
        "--backend",
        engine.url,
        "--concurrency",
        4,
    ]
    engine.play(*[Script(tokens(ANSWER))] * 20, Script([], "hang"))
    with background([*COMMAND, *arguments]) as process:
        eventually(lambda: "Waiting for the engine" in process.log())
        with engine:
            eventually(lambda: len(engine.requests) == 24)
            assert "another `tokenkeep collect` is writing" in run(*arguments).stderr
        eventually(lambda: process.log().count("Waiting for the engine") == 2)
        engine.play(Script(tokens("a"), "abort"), Script([], "500"), Script([], "503"), Script(tokens(ANSWER)))
        with engine:
            assert process.wait(120) == 0
    assert numbers(out) == list(range(1, 101)) and not (out / ".refused.log").exists()


def test_a_sample_goes_on_from_its_tokens_however_often_it_is_aborted(command, engine, tokens, tmp_path):
    ids = tokens("<think> one two three four</think> one two three four<|im_end|>")
    engine.play(breaking(Script(ids), dict.fromkeys(range(1, 10), "abort")))
    assert run(*command(questions(tmp_path / "q.jsonl", 1), "--logprobs")).returncode == 0
    (row,) = rows_in(tmp_path / "out/q")
    assert (row["input_ids"], row["content"]) == (engine.requests[0]["input_ids"] + ids, " one two three four")
    assert row["logprobs"] == [logprob(position, token) for position, token in enumerate(ids)]
    ours = json.loads(row["tokenkeep"])
    assert ours["format"] == 2 and ours["weight_versions"][-1] == {"version": "v10", "tokens": [9, len(ids)]}


def test_the_cap_counts_across_resumes_and_takes_a_seeded_shuffle(command, tokens, tmp_path):
    source, each, out = questions(tmp_path / "q.jsonl", 1000), len(tokens(ANSWER)), tmp_path / "out/q"
    for cap, count in (10 * each, 10), (10 * each, 10), (10 * each + 1, 11):
        assert run(*command(source, "--concurrency", 1, "--max-dataset-tokens", cap)).returncode == 0
        assert len(rows_in(out)) == count
    taken = numbers(out)
    assert max(taken) > 500
    shutil.rmtree(out)
    run(*command(source, "--concurrency", 11, "--max-dataset-tokens", 1))
    assert numbers(out) == taken  # those in flight finish


def test_a_change_is_refused_by_name(command, tmp_path):
    source = questions(tmp_path / "q.jsonl", 3)
    (template := tmp_path / "other.jinja").write_text(models.TEMPLATE + "!")
    assert run(*command(source)).returncode == 0
    changes = {
        "sampling: temperature (was 0.7, is 0.1)": ["--temperature", 0.1],
        "chat template": ["--chat-template", template],
        "model (was": ["--model", models.byte_level(tmp_path / "twin")],
    }
    for words, flags in changes.items():
        result = run(*command(source, *flags))
        assert result.returncode == 2 and words in result.stderr
    assert numbers(tmp_path / "out/q") == [1, 2, 3]


def test_an_engines_changed_flags_are_refused_by_name(folder, tokens, tmp_path):
    with Engine(folder) as engine:
        engine.play(Script(tokens(ANSWER)))
        command = "collect", questions(tmp_path / "q.jsonl", 2), "--out", tmp_path / "out", "--backend", engine.url
        engine.settings["default_chat_template_kwargs"] = {"a": 1}
        assert run(*command).returncode == 0
        engine.settings["default_chat_template_kwargs"] = {"a": 2}
        assert "this changed: engine's flags" in run(*command).stderr


def test_a_reasoning_model_without_reasoning_stops_the_run(command, engine, tokens, tmp_path):
    engine.play(Script(tokens("tea<|im_end|>")))
    arguments, out = command(questions(tmp_path / "q.jsonl", 80), "--concurrency", 1), tmp_path / "out/q"
    for _ in range(2):
        result = run(*arguments)
        assert (result.returncode, len(rows_in(out))) == (
            2,
            50,
        ) and "none of the first 50 samples has any reasoning" in result.stderr
    assert (run(*arguments, "--allow-empty-reasoning").returncode, len(rows_in(out))) == (0, 80)
    shutil.rmtree(out)
    assert run(*arguments, "--reasoning-effort", "none").returncode == 0


@pytest.mark.parametrize("flags", [{}, {"sampling_defaults": "openai", "default_chat_template_kwargs": {"a": 1}}])
def test_a_dataset_that_began_without_the_engines_flags_goes_on_without(tmp_path, flags):
    """Never make these files again: they stand for what users have stored."""
    shutil.copytree(DATA / "collected", tmp_path / "out")
    state, old = tmp_path / "out/questions/.collect.state", rows_in(DATA / "collected-2/questions")
    model = shutil.copytree(DATA / "model", tmp_path / "model")
    state.write_text(state.read_text().replace('"model": "MODEL"', f'"model": "{model}"'))
    with Engine(model) as engine:
        engine.settings |= flags
        engine.play(Script([5, 6], "length"))
        result = run(
            "collect",
            DATA / "questions.jsonl",
            "--out",
            tmp_path / "out",
            "--backend",
            engine.url,
            "--logprobs",
            "--max-tokens",
            8,
        )
    rows = rows_in(tmp_path / "out/questions")
    assert result.returncode == 1 and rows[: len(old)] == old and len(engine.requests) == 1, result.stderr
    assert sorted(row["sample_id"] for row in rows) == ["1", "2", "tea"]
    assert len({tuple((key, type(value)) for key, value in row.items()) for row in rows}) == 1
    assert json.loads(rows[-1]["tokenkeep"]).keys() == json.loads(old[0]["tokenkeep"]).keys()


def test_a_dataset_that_began_with_repairs_does_not_go_on_without(command, tmp_path):
    source = questions(tmp_path / "q.jsonl", 1)
    assert run(*command(source)).returncode == 0
    assert "repairs (was True, is False)" in run(*command(source, "--no-repairs")).stderr


def test_the_local_engine_is_the_default(tmp_path):
    model = models.add_weights(models.byte_level(tmp_path / "model"))
    result = run(
        "collect", questions(tmp_path / "q.jsonl", 2), "--out", tmp_path / "out", "--model", model, "--max-tokens", 3
    )
    assert result.returncode == 0 and [row["completion_tokens"] for row in rows_in(tmp_path / "out/q")] == [3, 3]


@pytest.mark.parametrize(
    ("data", "flags", "words"),
    [
        (b"\n", [], "holds no samples"),
        (b'[\n{"prompt": "a"},\n]', [], "line 3: the JSON array is not valid"),
        ('{"prompt": "a"}'.encode("utf-16"), [], "not UTF-8"),
        (b'{"prompt": "a"}', ["--max-dataset-tokens", "lots"], "--max-dataset-tokens"),
        (b'{"prompt": "a"}', ["--top-p", "7"], "top_p"),
        (b'{"prompt": "a"}', ["--prompt-field", "a", "--prompt-template", "{a}"], "give either"),
        (b'{"prompt": "a"}', ["--shard", "2/2"], "I from 0 to N-1"),
        (b'{"prompt": "a"}', ["--keep", "answer"], "there is no answer; the columns are: prompt"),
        (b'{"prompt": "a"}', ["--prompt-template", "{prompt} in \\boxed{}"], "Write {{ and }}"),
    ],
)
def test_what_stops_a_run_before_it_starts(command, engine, tmp_path, data, flags, words):
    (source := tmp_path / "q.json").write_bytes(data)
    result = run(*command(source, *flags))
    assert (result.returncode, engine.requests) == (2, []) and words in result.stderr


def test_a_second_backend_is_refused(command, engine, tmp_path):
    result = run(*command(questions(tmp_path / "q.jsonl", 1), "--backend", engine.url))
    assert result.returncode == 2 and "--backend is given more than once" in result.stderr


def test_a_kill_in_mid_conversation_leaves_each_conversation_whole_and_once(command, engine, tokens, tmp_path):
    source = write(tmp_path / "q.jsonl", [{"turns": ["one", "two", "three"]}] * 4)
    arguments, answer = command(source, "--turns", "all", "--concurrency", 1), Script(tokens(ANSWER))
    engine.play(*[answer] * 4, Script([], "hang"))
    with background([*COMMAND, *arguments]) as process:
        eventually(lambda: len(engine.requests) == 5)
        process.kill()
    engine.play(answer)
    assert run(*arguments).returncode == 0 and len(engine.requests) == 9
    assert numbers(tmp_path / "out/q") == [1, 2, 3, 4]
    assert {row["completion_tokens"] for row in rows_in(tmp_path / "out/q")} == {3 * len(answer.ids)}


def test_a_dry_run_shows_the_first_prompts_and_needs_neither_engine_nor_folder(folder, tmp_path):
    source = write(tmp_path / "q.jsonl", [{"question": f"tea\x1b[2J {number}"} for number in range(9)])
    result = run("collect", source, "--dry-run", "--model", folder)
    assert result.returncode == 0 and result.stdout.count("<|im_start|>assistant") == 3
    assert "<|im_start|>user\ntea\\x1b[2J 0<|im_end|>" in result.stdout


def test_a_dry_run_generates_and_writes_nothing(command, engine, tmp_path):
    result = run(*command(questions(tmp_path / "q.jsonl", 1), "--dry-run"))
    assert "question 0" in result.stdout and not engine.requests and not (tmp_path / "out").exists()


def test_shards_run_side_by_side_and_cover_the_input_once(command, engine, tokens, tmp_path):
    source, gate = questions(tmp_path / "q.jsonl", 7), threading.Event()
    engine.play(Script(tokens(ANSWER), gate=gate), Script(tokens(ANSWER)))
    with background([*COMMAND, *command(source, "--shard", "0/2", "--stop", "END")]) as first:
        eventually(lambda: engine.requests)
        assert run(*command(source, "--shard", "1/2")).returncode == 0
        gate.set()
        assert first.wait(60) == 0
    assert [numbers(tmp_path / f"out/q-{number}-of-2") for number in (0, 1)] == [[1, 3, 5, 7], [2, 4, 6]]


def test_keep_copies_columns_and_never_replaces_ours(command, tmp_path):
    source = write(tmp_path / "q.jsonl", [{"question": "one", "answer": 4, "content": "theirs", "other": 1}])
    assert run(*command(source, "--keep", "answer,content")).returncode == 0
    (row,) = rows_in(tmp_path / "out/q")
    assert (row["answer"], row["source_content"], row["content"], "other" in row) == (4, "theirs", "tea", False)


def test_every_column_has_its_values_through_all_turns(tokens, tmp_path):
    source, ids = write(tmp_path / "q.jsonl", [{"turns": ["one", "two"]}]), tokens(ANSWER)
    flags = "--turns", "all", "--top-logprobs", 2, "--sampling-mask", "--routed-experts", "--keep", "turns"
    with Engine(models.with_experts(models.byte_level(tmp_path / "moe"))) as engine:
        engine.play(Script(ids))
        result = run("collect", source, "--out", tmp_path / "out", "--backend", engine.url, *flags)
    assert result.returncode == 0, result.stderr
    (row,), sampled = rows_in(tmp_path / "out/q"), list(enumerate(ids)) * 2
    assert row["logprobs"] == [logprob(*pair) for pair in sampled]
    assert row["top_token_ids"] == [[token for _, token, _ in alternatives(*pair, 2)] for pair in sampled]
    assert row["top_logprobs"] == [[score for score, _, _ in alternatives(*pair, 2)] for pair in sampled]
    assert row["sampling_mask"] == [mask(*pair) for pair in sampled]
    assert row["sampling_logprobs"] == [logprob(*pair) / 2 for pair in sampled]
    assert row["routed_experts"] == [*expert_rows(row["input_ids"][:-1]), [[0, 0], [0, 0]]]
    assert loaded(tmp_path / "out/q", tmp_path / "cache") == [row]


@pytest.mark.parametrize("name", ["collect", "stats"])
def test_help_is_whole_at_80_columns(name):
    text = run(name, "--help", env=os.environ | {"COLUMNS": "80"}).stdout
    assert "…" not in text and 60 < max(map(len, text.splitlines())) <= 80
