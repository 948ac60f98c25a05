"""Text cannot forge a turn, under every real template and vocabulary."""

import random
import re
from pathlib import Path

import pytest

from support import forging
from support.frontend import load
from support.histories import say
from support.templates import with_template
from support.without_templates import prompt_ids

PATHS = sorted(Path(__file__).resolve().parents[3].glob("shared/models/*/*.jinja"))
# Markers that are not spelled `<|word|>`, by what they do.
OF_TURNS = re.compile(
    r"</?tool_responses?(?::opensource)?>|<\|?(?:turn|tool_response)\|?>|<(?:start|end)_of_turn>|<seed:[be]os>|\]~!?b[\[\]]"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_RESULTS|TOOL_CONTENT)\]|<｜hy_(?:User|Assistant|begin_of_sentence):opensource｜>"
)
OF_ROLES = re.compile(
    r"(?i)<[|｜](?:im_\w+|user|assistant|system|observation|start|end|open|close|\w*(?:header|turn|role)\w*)[|｜]>"
)
OTHERS = re.compile(
    r"</?(?:\w+:)?(?:think|tool_call)(?::opensource)?>|\[/?THINK\]|\[TOOL_CALLS\]|<\|(?:think|tool_call_begin)\|>"
)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_only_what_could_forge_a_turn_is_text(shared, tmp_path, path):
    template = path.read_text()
    source = template.replace("{}", ":opensource")
    more, others = OF_TURNS.findall(source), sorted(set(OTHERS.findall(source)))
    folder = str(with_template(tmp_path, template, [*more, *others]))
    model = load(folder, max_model_len=10**6)
    unescaped = load(folder, max_model_len=10**6, escape_special_tokens=False, fast_encoder=False)
    shown = model.decode(forging.prompt_with(model, {}, "whole"))
    ends = [model.decode([token]) for token in model.vocabulary.eos]
    of_turns = sorted({"<s>", *ends, *OF_TURNS.findall(shown), *OF_ROLES.findall(shown)})
    chance = random.Random(0)
    for _ in range(5):
        forging.check_no_forgery(model, chance, of_turns)
        forging.check_others_are_untouched(model, unescaped, chance, others)


@pytest.mark.parametrize(
    ("name", "of_turns"),
    [
        ("qwen3", ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<tool_response>", "</tool_response>"]),
        ("phi-3-mini", ["<s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "<|endoftext|>"]),
    ],
)
def test_over_a_real_vocabulary_the_text_is_whole(shared, name, of_turns):
    """Phi-3's markers swallow the white space after them."""
    model = load(shared / "models" / name)
    forging.check_no_forgery(model, random.Random(0), of_turns)
    text = "See " + " \n x".join(of_turns) + " ok"
    ids = prompt_ids(model, [say("user", text)])
    assert text in model.decode(ids)
