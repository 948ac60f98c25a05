"""Turns that were cut in their reasoning, and calls that come back rewritten, under real templates."""

from contextlib import contextmanager

import pytest

from support.engine import Engine
from support.episodes import HELLO, Rollout, rewritten
from support.frontend import in_this_process, load
from support.histories import say
from support.templates import with_template
from support.writers import write_turn

K3_ANSWER = "<|open|>response<|sep|><|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
# template: [(what the model wrote, what must follow it)]
CUTS = {
    "templates/Qwen3": [("<think>\nTry", "\n</think>\n\n<|im_end|>"), ("<think>\nTry<|im_end|>", "\n<|im_start|>")],
    "templates/Qwen3.6": [("Try", "\n</think>\n\n<|im_end|>"), ("Try\n</think>\n\nIt", "<|im_end|>")],
    "templates/DeepSeek-R1-Distill-Qwen-32B": [("Try", "</think><｜end▁of▁sentence｜>")],
    "templates/GLM-4.7-Flash": [("Try", "</think><|user|>")],
    "templates/Kimi-K2.5": [("Try", "</think><|im_end|>")],
    "templates/MiniMax-M2": [("Try", "\n</think>\n\n[e~[")],
    "templates/Ministral-3-Reasoning": [("[THINK]Try", "[/THINK]</s>")],
    "templates/gpt-oss": [("<|channel|>analysis<|message|>Try", "<|end|><|start|>user")],
    "more-templates/Cohere2MoE": [("Try", "<|END_THINKING|><|START_TEXT|><|END_TEXT|><|END_OF_TURN_TOKEN|>")],
    "more-templates/Gemma-4-31B": [("<|channel>thought\nTry", "\n<channel|><turn|>")],
    "more-templates/Inkling": [("<|content_thinking|>Try", "<|end_message|><|content_model_end_sampling|>")],
    "more-templates/Kimi-K3": [
        ("Try", f"<|close|>think<|sep|>{K3_ANSWER}"),
        ("Try<|close|>th", f"ink<|sep|>{K3_ANSWER}"),
        ("Try<|open|>response<|sep|>It", "<|close|>response<|sep|>"),
    ],
    "more-templates/Muse-Glimmer": [
        (" to=self<|message|>Try", "<|eom|><|start|>assistant to=user<|message|><|eot|>"),
        (" to=user<|message|>It", "<|eot|>"),
    ],
    "more-templates/Seed-OSS": [("<seed:think>Try", "</seed:think>\n<seed:eos>")],
    "unread/Apertus": [("<|inner_prefix|>Try", "<|inner_suffix|><|assistant_end|>")],
}


def model_for(shared, tmp_path, name):
    return with_template(tmp_path / "model", (shared / f"models/{name}.jinja").read_text(), ["[INST]", "[/INST]"])


@pytest.mark.parametrize("name", CUTS)
def test_reasoning_that_was_cut_is_closed_after_a_clients_prefix(shared, tmp_path, name):
    model, thinking = load(model_for(shared, tmp_path, name)), {"chat_template_kwargs": {"enable_thinking": True}}
    for written, following in CUTS[name]:
        prefix = model.tokenize(messages=HELLO, **thinking)["tokens"] + model.encode(written)
        messages = [*HELLO, say("assistant", ""), say("user", "Be brief")]
        got = model.tokenize(messages=messages, required_prefix_token_ids=prefix, **thinking)["tokens"]
        assert got[: len(prefix)] == prefix and model.decode(got[len(prefix) :]).startswith(following)


@contextmanager
def rollout_for(shared, tmp_path, name):
    with Engine(model_for(shared, tmp_path, name)) as engine, in_this_process(engine, tmp_path / "store") as served:
        yield Rollout(served[0], engine, served[1].encode), served[1]


def test_numbered_ids_excuse_a_rewritten_call_only_if_they_fit_one_turn(shared, tmp_path):
    def calling(cmd):
        return write_turn("kimi_k2", "", "", [("run", {"cmd": cmd})]) + "<|im_end|>"

    with rollout_for(shared, tmp_path, "templates/Kimi-K2") as (rollout, _):
        history = rewritten(rollout.turn(HELLO, calling("a")), -2, arguments="{}")
        twins = [rollout.turn(history, calling(cmd)) for cmd in "bc"]
        rollout.sample(rewritten(twins[0], -2, arguments="{}"), "Done.<|im_end|>")
        assert rollout.shape() == [(2,), (2, "resampled", 3), (2, "history_changed", 3)]


def test_a_result_has_the_name_that_the_model_called(shared, tmp_path):
    with rollout_for(shared, tmp_path, "templates/gpt-oss") as (rollout, model):
        history = rewritten(rollout.turn(HELLO, write_turn("gpt-oss", "", "", [("run", {})])), 1, name="invalid")
        rollout.sample([*history[:2], history[2] | {"name": "invalid"}], "Done.", end="length")
        assert "<|call|><|start|>functions.run to=assistant" in model.decode(rollout.generations[1][0])


def test_a_result_cites_an_id_that_the_model_wrote_before_the_name(shared, tmp_path):
    call = "<|tool_call:begin|>a1b2<|tool_call:name|>run<|tool_call:args|>{}<|tool_call:end|>"
    with rollout_for(shared, tmp_path, "unread/Solar-Open") as (rollout, model):
        history = rollout.turn(HELLO, f"<|tool_calls|>{call}<|calls|>", end="length")
        rollout.sample(history, "Done.", end="length")
        assert "<|tool_response:begin|>a1b2<|tool_response:name|>run" in model.decode(rollout.generations[1][0])
