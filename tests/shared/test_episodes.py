"""The sixth law, under real templates."""

import pytest
from hypothesis import settings

from support.engine import Engine
from support.episode_machine import check_episodes
from support.episodes import HELLO, Rollout
from support.frontend import in_this_process
from support.templates import with_template
from support.writers import write_turn

RUN = [("run", {"cmd": "ls"})]
ENDINGS = {
    "Qwen3.6": lambda text: f"{_opened(text)}<|im_end|>",
    "Kimi-K2": lambda text: f"{text}<|im_end|>",
    "GLM-4.6": lambda text: text + ("<|observation|>" if "<tool_call>" in text else "<|user|>"),
    "DeepSeek-V3.1": lambda text: f"{text.rpartition('</think>')[2]}<｜end▁of▁sentence｜>",
    "MiniMax-M2": lambda text: f"{_opened(text)}[e~[",
    "Mistral-Small-3.2": lambda text: f"{text}</s>",
    "gpt-oss": lambda text: text if text.endswith("<|call|>") else text.removesuffix("<|end|>") + "<|return|>",
}


def _opened(text):
    """After a prompt that opens the reasoning."""
    return text.removeprefix("<think>\n") if text.startswith("<think>") else f"</think>\n\n{text}"


@pytest.mark.parametrize("name", ENDINGS)
def test_the_law_holds_whatever_happens(shared, tmp_path, name):
    folder = with_template(tmp_path / "model", (shared / f"models/templates/{name}.jinja").read_text())
    check_episodes(folder, tmp_path / "store", ENDINGS[name], settings().max_examples // 12)


@pytest.mark.parametrize(
    ("name", "output", "cited"),
    [
        ("Kimi-K2", write_turn("kimi_k2", "", "Ok.", RUN) + "<|im_end|>", "## Return of functions.run:7"),
        ("Mistral-Small-3.2", write_turn("mistral, with IDs", "", "", RUN) + "</s>", "[TOOL_RESULTS]abcdef123"),
        (
            "Mistral-Nemo-2407",
            '[TOOL_CALLS][{"name": "run", "arguments": {"a": {}, "id": "argument1"}, "id": "abcdefghi"}]</s>',
            '"call_id": "abcdefghi"',
        ),
        ("gpt-oss", write_turn("gpt-oss", "", "Ok.", RUN), "<|call|><|start|>functions.run to=assistant"),
    ],
)
@pytest.mark.parametrize("is_split", [False, True])
def test_a_result_cites_the_call_as_the_model_wrote_it(shared, tmp_path, name, output, cited, is_split):
    folder = with_template(tmp_path / "model", (shared / f"models/templates/{name}.jinja").read_text())
    with Engine(folder) as engine, in_this_process(engine, tmp_path / "store") as (http, model):
        rollout = Rollout(http, engine, model.encode)
        question, reply, result = rollout.turn(HELLO, output)
        replies = [reply | {"content": ""}, {"role": "assistant", "content": reply["content"]}] if is_split else [reply]
        rollout.sample([question, *replies, result], "Done.", end="length")
        assert rollout.shape() == [(2,)] and cited in model.decode(rollout.generations[1][0])
