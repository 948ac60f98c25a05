"""Exact prefixes on every family. The expected endings are written out here, and derived in the product."""

import json
import shutil

import pytest

from support.frontend import load
from support.models import TOOLS
from support.processes import HELLO

QWEN_USER = "\n<|im_start|>user\nNEXT<|im_end|>\n<|im_start|>assistant\n"
QWEN_TOOL = "\n<|im_start|>user\n<tool_response>\nNEXT\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
DEEPSEEK = "<｜end▁of▁sentence｜>"
OUTPUT = "<｜tool▁output▁begin｜>NEXT<｜tool▁output▁end｜>"
LLAMA = "<|start_header_id|>{}<|end_header_id|>\n\n"
# family: ((the EOS of an answer, what follows it), (the EOS of a call, what follows it))
ENDINGS = {
    "qwen3": (("<|im_end|>", QWEN_USER), ("<|im_end|>", QWEN_TOOL)),
    "qwen3.5": (("<|im_end|>", QWEN_USER + "<think>\n"), ("<|im_end|>", QWEN_TOOL + "<think>\n")),
    "qwen3-coder": (("<|im_end|>", QWEN_USER), ("<|im_end|>", QWEN_TOOL.replace("response><", "response>\n<"))),
    "kimi-k2.5": (
        ("<|im_end|>", "<|im_user|>user<|im_middle|>NEXT<|im_end|><|im_assistant|>assistant<|im_middle|><think>"),
        (
            "<|im_end|>",
            "<|im_system|>tool<|im_middle|>## Return of functions.run:0\nNEXT<|im_end|><|im_assistant|>assistant<|im_middle|><think>",
        ),
    ),
    "glm-4.6": (
        ("<|user|>", "\nNEXT<|assistant|>"),
        ("<|observation|>", "\n<tool_response>\nNEXT\n</tool_response><|assistant|>"),
    ),
    "glm-4.7": (
        ("<|user|>", "NEXT<|assistant|><think>"),
        ("<|observation|>", "<tool_response>NEXT</tool_response><|assistant|><think>"),
    ),
    "deepseek-v3": (
        (DEEPSEEK, "<｜User｜>NEXT<｜Assistant｜><think>\n"),
        (DEEPSEEK, f"<｜tool▁outputs▁begin｜>{OUTPUT}<｜tool▁outputs▁end｜>"),
    ),
    "deepseek-v3.1": ((DEEPSEEK, "<｜User｜>NEXT<｜Assistant｜><think></think>"), (DEEPSEEK, OUTPUT)),
    "deepseek-v3.2": (
        (DEEPSEEK, "<｜User｜>NEXT<｜Assistant｜><think></think>"),
        (DEEPSEEK, "\n\n<function_results>\n<result>NEXT</result>\n</function_results>\n\n<think></think>"),
    ),
    "minimax-m2": (
        ("[e~[", "\n]~b]user\nNEXT[e~[\n]~b]ai\n<think>\n"),
        ("[e~[", "\n]~b]tool\n<response>NEXT</response>[e~[\n]~b]ai\n<think>\n"),
    ),
    "llama-3.1": (
        ("<|eot_id|>", f"{LLAMA.format('user')}NEXT<|eot_id|>{LLAMA.format('assistant')}"),
        ("<|eot_id|>", f'{LLAMA.format("ipython")}"NEXT"<|eot_id|>{LLAMA.format("assistant")}'),
    ),
    "mistral-nemo": (
        ("</s>", "[INST]NEXT[/INST]"),
        ("</s>", '[TOOL_RESULTS]{"content": NEXT, "call_id": "abcdef123"}[/TOOL_RESULTS]'),
    ),
    "ministral-3": (("</s>", "[INST]NEXT[/INST]"), ("</s>", "[TOOL_RESULTS]NEXT[/TOOL_RESULTS]")),
    "gpt-oss": (
        ("<|return|>", "<|start|>user<|message|>NEXT<|end|><|start|>assistant"),
        (
            "<|call|>",
            '<|start|>functions.run to=assistant<|channel|>commentary<|message|>"NEXT"<|end|><|start|>assistant',
        ),
    ),
    "phi-3-mini": (("<|end|>", "<|user|>NEXT<|end|><|assistant|>"), None),
}
# Cut short, as by the token limit: no template could render these arguments again.
CALL = {"id": "abcdef123", "type": "function", "function": {"name": "run", "arguments": '{"cmd": "l'}}
AFTER_USER = [{"role": "assistant", "content": "Hello", "reasoning": "hm"}, {"role": "user", "content": "NEXT"}]
AFTER_TOOL = [
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdef123", "content": "NEXT"},
]


@pytest.fixture(scope="module")
def common_words(shared, tmp_path_factory):
    """The shared models, but with only the most common tenth of Qwen3's vocabulary."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "templates").symlink_to(shared / "models/templates")
    (folder / "qwen3").mkdir()
    for name in "config.json", "tokenizer_config.json":
        shutil.copy(shared / "models/qwen3" / name, folder / "qwen3")
    tokenizer = json.loads((shared / "models/qwen3/tokenizer.json").read_text())
    bpe, count = tokenizer["model"], 15_000
    bpe["vocab"] = {piece: token for piece, token in bpe["vocab"].items() if token < count}
    bpe["merges"] = bpe["merges"][: count - 256]  # each makes the next token after the bytes
    (folder / "qwen3/tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture
def load_family(families, common_words, tmp_path, monkeypatch):
    """A family that only borrows Qwen3's vocabulary does with less of it, which takes seconds less to load."""

    def load_family(family):
        if not family.startswith(("qwen3", "phi-3")):
            monkeypatch.setattr(families, "MODELS", common_words)
        return load(families.build(family, tmp_path), fast_encoder=False)

    return load_family


def test_no_family_is_left_out(families):
    assert ENDINGS.keys() == {*families.FAMILIES, "phi-3-mini"}


@pytest.mark.parametrize("family", ENDINGS)
def test_the_prompt_is_the_prefix_the_turns_end_once_and_what_follows(load_family, family):
    model = load_family(family)
    encode = model.encode
    # Letter by letter, as text would never encode.
    sampled = [model.tokenizer.convert_tokens_to_ids(letter) for letter in "Hello"]
    assert sampled != encode("Hello")
    for (turn, following), ending in zip((AFTER_USER, AFTER_TOOL), ENDINGS[family], strict=True):
        if not ending:
            continue
        tools = TOOLS if "tool_calls" in turn else []
        eos, *rest = encode("".join(ending))
        prompt = model.tokenize(messages=HELLO, tools=tools)["tokens"]
        if model.decode(prompt).rstrip().endswith("<think>"):
            prompt += encode("</think>")  # so that what is sampled is the answer
        closer = encode("<|end|>") if ending[0] == "<|return|>" else [eos]
        # On EOS; cut by the limit; cut by a stop string that is in the tokens and not in the text.
        for kept, added in (sampled + [eos], []), (sampled, closer), (sampled + encode(" END"), closer):  # noqa: RUF005
            body = {"messages": [*HELLO, turn, following], "tools": tools, "required_prefix_token_ids": prompt + kept}
            got = model.tokenize(**body)["tokens"]
            assert model.vocabulary.join(got[len(prompt + kept) :]) == model.vocabulary.join(added + rest)
            assert got == prompt + kept + added + rest


def test_an_eos_that_is_the_wrong_roles_marker_does_not_replace_the_right_one(load_family):
    model = load_family("glm-4.7")
    prefix = model.encode("x<|user|>")
    body = {"messages": HELLO + AFTER_TOOL, "tools": TOOLS, "required_prefix_token_ids": prefix}
    got = model.tokenize(**body)["tokens"]
    assert model.vocabulary.join(got).startswith(b"x<|user|><|observation|><tool_response>NEXT")
