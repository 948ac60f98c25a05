"""`--parser-path sglang`, through SGLang's real detectors."""

import json
from pathlib import Path

import pytest
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser

from support.engine import Script, logprob
from support.models import TOOLS
from support.processes import KEEP_ALL, add_up, scores, serving
from support.writers import TURNS, WRITERS, parsers_of, write_turn
from tokenkeep import Completion, Keeper
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS
from tokenkeep.testing import Stream

CALL = '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'
PATH = {"parser_path": "sglang", "tools": TOOLS}
HERMES = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes", **PATH}


def test_48_logprobs_with_the_hidden_eos_and_the_prompt_ids_once(engine, tokens):
    head, tail = tokens("<think>\n"), tokens("\n</think>\n\n", CALL, "<|im_end|>")
    ids, prompt = head + tokens(" word" * (48 - len(head) - len(tail))) + tail, list(range(30, 217))
    wanted = [(token, logprob(position, token)) for position, token in enumerate(ids)]
    assert len(wanted) == 48
    with serving("--backend", engine.url, "--parser-path", "sglang") as server:
        for step in 1, 7:
            engine.play(Script(ids, step=step, pause=0.001))
            got = add_up(server.chat(input_ids=prompt, tools=TOOLS, stream=True, **KEEP_ALL).text)
            assert (scores(got["entries"]), got["ids"], got["prompts"]) == (wanted, ids, [prompt])
            assert got["calls"] == {0: {"name": "run", "arguments": '{"cmd": "ls"}'}} and "word" in got["reasoning"]
            assert got["last"]["finish_reason"] == "tool_calls" and "spans" not in got["last"]["tokenkeep"]
        assert server.choice(input_ids=prompt, tools=TOOLS, **KEEP_ALL)["logprobs"]["content"] == got["entries"]


def test_a_recording_from_the_live_engine():
    stream = Stream.load(Path(__file__).parent.parent / "data/recordings/sglang.jsonl")
    read = stream.assert_laws()
    assert stream.options.parser_path == "sglang" and [call.name for call in read.calls] == ["run"]
    assert stream.vocabulary.join(read.ids).endswith(b"</tool_call><|im_end|>")


# SGLang has no parser for two of these, and reads the third one's markers from a real tokenizer.
LEFT_OUT = {"seed_oss", "olmo3", "hunyuan"}
OPENED = "<|START_THINKING|>"  # SGLang's detector counts on the prompt to have it


@pytest.mark.parametrize("name", sorted(TOOL_FORMATS.keys() - LEFT_OUT))
def test_every_declared_tool_format_is_read(name):
    style = next(style for style in WRITERS if TOOL_FORMATS.get(style) == TOOL_FORMATS[name])
    output = write_turn(style, "hm", "", [("run", {"cmd": "ls"})])
    output = output.removesuffix("<|call|>").removeprefix(OPENED)
    stream = Stream.script(output, **parsers_of(style) | {"tool_call_parser": name}, **PATH)
    if style == "gpt-oss":  # its closer is the EOS
        stream.vocabulary.pieces[0] = b"<|call|>"
    read = stream.assert_laws()
    assert read.reasoning.strip() == "hm"
    assert [(call.name, json.loads(call.arguments)) for call in read.calls] == [("run", {"cmd": "ls"})]


@pytest.mark.parametrize("name", sorted(REASONING_FORMATS.keys() - LEFT_OUT))
def test_every_declared_reasoning_format_is_read(name):
    style = "cohere_command4" if name.startswith("cohere") else name if name in TURNS else "hermes"
    output = write_turn(style, "hm", "Yes.", []).removeprefix(OPENED)
    read = Stream.script(output, reasoning_parser=name, parser_path="sglang").assert_laws()
    assert (read.reasoning.strip(), read.content.strip()) == ("hm", "Yes.")


@pytest.mark.parametrize(("dropped", "kept"), [("qwen25", "qwen"), ("glm45", "glm")])
def test_a_dropped_name_gets_the_detector_that_it_had(monkeypatch, dropped, kept):
    detectors = FunctionCallParser.ToolCallParserEnum
    monkeypatch.setattr(FunctionCallParser, "ToolCallParserEnum", {name: detectors[name] for name in ("hermes", kept)})
    used = set()
    monkeypatch.setattr(
        FunctionCallParser, "parse_stream_chunk", lambda self, text: used.add(type(self.detector)) or (text, [])
    )
    Stream.script("Yes.", tool_call_parser=dropped, **PATH).assert_laws()
    assert used == {detectors[kept]}


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="qwen26"):
        Stream.script("Yes.", tool_call_parser="qwen26", **PATH).assert_laws()


@pytest.mark.parametrize(
    "options",
    [
        {"tool_call_parser": name, **PATH}
        for name in FunctionCallParser.ToolCallParserEnum
        if name not in ("response_template", "ergo")  # these need their own model's tokenizer
    ]
    + [
        {"reasoning_parser": name, "parser_path": "sglang"}
        for name in ReasoningParser.DetectorMap
        if name != "response_template"
    ],
    ids=lambda options: next(iter(options.values())),
)
def test_every_detector_keeps_every_token(options):
    output = f"<think>hm 🍵</think> so <{CALL}"
    stream = Stream.script(output, **options)
    assert stream.vocabulary.join(stream.assert_laws().ids) == output.encode() + b"<eos>"


def test_a_stop_string_matches_in_the_detectors_content():
    read = Stream.script("<think>END</think>one END two", stop=["e E"], **HERMES).assert_laws()
    assert (read.reasoning, read.content, len(read.ids)) == ("END", "on", 5)


def test_the_prompt_can_open_the_reasoning():
    read = Stream.script("a</think>b", prompt="<think>\n", **HERMES).assert_laws()
    assert (read.reasoning, read.content) == ("a", "b")


def test_an_exception_in_a_detector_loses_nothing(monkeypatch):
    parse = FunctionCallParser.parse_stream_chunk
    monkeypatch.setattr(
        FunctionCallParser, "parse_stream_chunk", lambda self, text: 1 / 0 if "name" in text else parse(self, text)
    )
    read = Stream.script(f"<think>hm</think>So {CALL} then", **HERMES).assert_laws()
    assert (read.reasoning, read.content, read.calls) == ("hm", f"So {CALL} then", [])
    assert "ZeroDivisionError" in read.finish.warnings[0].message


def test_a_pause_and_a_resume_add_up_at_every_token():
    stream = Stream.script(f"<think>\nhm\n</think>\n\nOk.\n{CALL}", **HERMES)
    whole = Completion.of(stream.deltas())
    for at in range(1, len(stream.steps)):
        paused, resumed = (Keeper(stream.vocabulary, stream.options) for _ in range(2))
        first = Completion.of([*map(paused.feed, stream.steps[:at]), paused.pause()])
        resumed.resume(first.ids)
        rest = Completion.of(map(resumed.feed, stream.steps[at:]))
        assert (first.reasoning + rest.reasoning, first.content + rest.content) == (whole.reasoning, whole.content)
        assert "".join(call.name + call.arguments for call in first.calls + rest.calls) == 'run{"cmd": "ls"}'
        assert first.ids + rest.ids == whole.ids
