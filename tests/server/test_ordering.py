"""For each parser path, the regression that other servers fail: identity and order, not counts."""

import pytest

from support.engine import Script, logprob
from support.models import TOOLS
from support.processes import KEEP_ALL, add_up, events_of, scores, serving
from tokenkeep import Completion
from tokenkeep.testing import Stream

CALL = '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'


def scored(ids):
    return [(token, logprob(position, token)) for position, token in enumerate(ids)]


@pytest.fixture(scope="module")
def jail(engine):
    with serving("--backend", engine.url, "--parser-path", "jail", "--markers", "text") as server:
        yield server


@pytest.mark.parametrize("script", [{}, {"step": 5}, {"step": 3, "cumulative": True}])
def test_48_logprobs_with_the_hidden_eos_and_187_prompt_ids_once(server, engine, tokens, script):
    head, tail = tokens("<think>\n"), tokens("\n</think>\n\n", "Paris.\n", CALL, "<|im_end|>")
    ids = head + tokens(" word" * (48 - len(head) - len(tail))) + tail
    prompt = list(range(30, 30 + 187))
    assert len(ids) == 48
    engine.play(Script(ids, pause=0.001, **script))

    streamed = add_up(server.chat(input_ids=prompt, tools=TOOLS, stream=True, **KEEP_ALL).text)
    assert (scores(streamed["entries"]), streamed["ids"], streamed["prompts"]) == (scored(ids), ids, [prompt])
    assert streamed["entries"][-1]["token"] == "<|im_end|>" and streamed["content"] == "Paris."

    whole = server.chat(input_ids=prompt, tools=TOOLS, **KEEP_ALL).json()
    (choice,) = whole["choices"]
    assert (choice["logprobs"]["content"], choice["token_ids"], whole["prompt_token_ids"]) == (
        streamed["entries"],
        ids,
        prompt,
    )
    assert choice["tokenkeep"] == streamed["last"]["tokenkeep"]


def test_unified_keeps_the_order_of_text_that_queues_behind_a_split_opener():
    pieces = ["first <tool", "_call> is a tag, ", "then <tool_", 'call>{"name": "now"}</tool_call>', " again"]
    options = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes", "markers": "text", "tools": TOOLS}
    stream = Stream.script(pieces, prompt="<think>", finish="length", **options)
    a, b, c, d, e = (step.logprobs[0] for step in stream.steps)

    assert [delta.logprobs for delta in stream.deltas()] == [[], [a, b], [], [], [c, d, e]]
    assert Completion.of(stream.deltas()).reasoning == "".join(pieces)
    assert stream.assert_laws().logprobs == [a, b, c, d, e]


def test_the_jail_swallows_a_call_and_its_eos_and_still_sends_the_eos_last(jail, engine, tokens):
    ids = tokens(CALL.removesuffix("\n</tool_call>"), "<|im_end|>")
    engine.play(Script(ids, pause=0.001))
    text = jail.chat(tools=TOOLS, stream=True, **KEEP_ALL).text
    role, finish = (chunk["choices"][0] for chunk in events_of(text))
    assert role["delta"]["role"] == "assistant" and finish["finish_reason"] == "tool_calls"
    assert scores(finish["logprobs"]["content"]) == scored(ids)
    assert add_up(text)["calls"] == {0: {"name": "run", "arguments": '{"cmd": "ls"}'}}


def test_the_jail_keeps_two_interleaved_choices_apart(jail, engine, tokens):
    outputs = [
        tokens(" one two three", CALL, "<|im_end|>"),
        tokens(" four word more", CALL.replace("ls", "pwd"), "<|im_end|>"),
    ]
    engine.play(lambda request: Script(outputs[request["sampling_params"]["sampling_seed"]], pause=0.005))
    text = jail.chat(tools=TOOLS, n=2, seed=0, stream=True, **KEEP_ALL).text
    for index, command in enumerate(["ls", "pwd"]):
        choice = add_up(text, index)
        assert scores(choice["entries"]) == scored(outputs[index])
        assert choice["calls"] == {0: {"name": "run", "arguments": f'{{"cmd": "{command}"}}'}}
