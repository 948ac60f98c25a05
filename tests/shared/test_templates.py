"""Every real template: its format is detected, and what it renders parses back."""

import json
import re

import pytest

from support import models
from support.frontend import load
from support.processes import HELLO, calls_in, warnings_in
from tokenkeep.declarations import markers_of
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS

# template: (tool calls, reasoning)
FORMATS = {
    "DeepSeek-R1-Distill-Qwen-32B": ("deepseekv3", "qwen3"),
    "DeepSeek-V3": ("deepseekv3", "qwen3"),
    "DeepSeek-V3.1": ("deepseekv31", "qwen3"),
    "DeepSeek-V3.2": ("deepseekv32", "qwen3"),
    "GLM-4.5": ("glm45", "glm45"),
    "GLM-4.6": ("glm45", "glm45"),
    "GLM-4.7-Flash": ("glm47", "qwen3"),
    "Hermes-3-tool_use": ("hermes", None),
    "Kimi-K2": ("kimi_k2", None),
    "Kimi-K2.5": ("kimi_k2", "kimi_k2"),
    "Llama-3.1": ("llama3", None),
    "MiniMax-M2": ("minimax-m2", "qwen3"),
    "Ministral-3-Reasoning": ("mistral", "mistral"),
    "Mistral-Nemo-2407": ("mistral", None),
    "Mistral-Small-3.2": ("mistral", None),
    "Qwen2.5": ("hermes", None),
    "Qwen3": ("hermes", "qwen3"),
    "Qwen3-Coder": ("qwen3_coder", None),
    "Qwen3-Instruct-2507": ("hermes", None),
    "Qwen3.5-nothink": ("qwen3_coder", "qwen3"),
    "Qwen3.5-think": ("qwen3_coder", "qwen3"),
    "Qwen3.6": ("qwen3_coder", "qwen3"),
    "gpt-oss": ("gpt-oss", "gpt-oss"),
}
DROP_ALL_REASONING = {"DeepSeek-R1-Distill-Qwen-32B", "DeepSeek-V3", "DeepSeek-V3.1"}
ARGUMENTS = {"cmd": 'echo "é"\n  007', "dry": True, "env": {"A": [1, None]}}
TYPES = {"cmd": {"type": "string"}, "dry": {"type": "boolean"}, "env": {"type": "object"}}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object", "properties": TYPES}}}]


def test_no_template_is_left_out(shared):
    assert {path.stem for path in (shared / "models/templates").iterdir()} == FORMATS.keys()


@pytest.fixture(scope="module", params=FORMATS)
def named_model(request, shared, tmp_path_factory):
    template = (shared / f"models/templates/{request.param}.jinja").read_text()
    calls, reasoning = FORMATS[request.param]
    literals = markers_of(TOOL_FORMATS[calls], REASONING_FORMATS.get(reasoning))
    markers = [marker.decode() for marker in literals if re.fullmatch(rb"<.+>|\[.+\]", marker)]
    roles = sorted({"</s>", *re.findall(r"<[|｜][\w▁]+[|｜]>|\[e~\[", template)} - set(markers))
    folder = models.byte_level(tmp_path_factory.mktemp("model"), special=roles, markers=markers, template=template)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": "</s>", "eos_token": "</s>"}))
    return request.param, load(folder, max_model_len=10**6, fast_encoder=False)


def turn(name, **fields):
    call_id = "functions.run:0" if name.startswith("Kimi") else "abcdef123"
    call = {"id": call_id, "type": "function", "function": {"name": "run", "arguments": json.dumps(ARGUMENTS)}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


def test_the_formats_are_detected(named_model):
    name, model = named_model
    assert (model.options.tool_call_parser, model.options.reasoning_parser) == FORMATS[name]


def test_a_rendered_call_parses_back(named_model):
    name, model = named_model
    ids = model.prompt(messages=[*HELLO, turn(name)], tools=TOOLS, add_generation_prompt=False)
    prompt = model.prompt(messages=HELLO, tools=TOOLS)
    same = next((i for i, (a, b) in enumerate(zip(ids, prompt, strict=False)) if a != b), len(prompt))
    choice = model.choice(ids[same:], "length", input_ids=ids[:same], tools=TOOLS)
    assert (calls_in(choice["message"]), warnings_in(choice)) == ([("run", ARGUMENTS)], [])


@pytest.mark.parametrize("content", [None, "Looking."])
def test_history_renders_with_its_reasoning(named_model, content):
    name, model = named_model
    made = turn(name, reasoning="the plan", content=content)
    result = {"role": "tool", "tool_call_id": made["tool_calls"][0]["id"], "content": "the result"}
    messages = [{"role": "developer", "content": "the rules"}, *HELLO, made, result]
    text = model.decode(model.prompt(messages=messages, tools=TOOLS, chat_template_kwargs={"thinking": True}))
    assert "the result" in text and "the rules" in text
    assert ("the plan" in text) == (FORMATS[name][1] is not None and name not in DROP_ALL_REASONING)
    assert "None" not in text.rpartition("Hello")[2]


@pytest.mark.parametrize("result", ["", 'a "quoted"\nresult'])
def test_only_a_prefix_of_an_earlier_turn_is_a_mismatch(named_model, result):
    """The turns are all alike, so only their number tells."""
    name, model = named_model
    call = turn(name)
    rounds = [call, {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": result}]
    start = [{"role": "system", "content": "the rules"}, *HELLO]

    def warnings(count):
        earlier = model.prompt(messages=[*start, *rounds * count, call], tools=TOOLS, add_generation_prompt=False)
        prefix = model.encode(model.decode(earlier).rstrip())
        body = {"messages": start + rounds * 3, "tools": TOOLS, "required_prefix_token_ids": prefix}
        return warnings_in(model.choice([], "length", **body))

    assert (warnings(2), warnings(1)) == ([], ["prefix_mismatch"])
