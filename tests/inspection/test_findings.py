import pytest

from support.replies import EOS, chat, codes, report
from support.writers import WRITERS, write_turn

CALLS = [("run", {"cmd": "ls docs", "depth": 2}), ("now", {})]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
styles = pytest.mark.parametrize("style", [style for style in WRITERS if "bare" not in style])


def turn(style, calls=CALLS):
    """The model's output, and the message that has all of it."""
    message = {"reasoning": "I need it.", "content": "Let me look.", "calls": calls}
    return write_turn(style, **message), message


@styles
@pytest.mark.parametrize("calls", [[], CALLS])
def test_a_sound_reply_has_no_findings(style, calls):
    output, message = turn(style, calls)
    assert codes(chat(output, **message)) == []


@styles
@pytest.mark.parametrize("kept", [0, 1])
def test_a_dropped_call(style, kept):
    output, message = turn(style)
    # What follows Llama's first call has no marker, so it is a call only if it names a tool that is known.
    code = "text_dropped" if (style, kept) == ("llama3", 1) else "call_dropped"
    assert code in codes(chat(output, **message | {"calls": CALLS[:kept]}))


@styles
@pytest.mark.parametrize("arguments", [{"depth": 2}, {"cmd": "ls", "depth": 2}])
def test_a_dropped_argument(style, arguments):
    output, message = turn(style)
    assert codes(chat(output, **message | {"calls": [("run", arguments), CALLS[1]]})) == ["arguments_dropped"]


@pytest.mark.parametrize("value", ["inf", "nan"])
def test_an_argument_that_the_server_made_no_number_of_is_not_dropped(value):
    output, message = turn("qwen3_coder", [("run", {"cmd": "ls", "depth": value})])
    assert codes(chat(output, **message | {"calls": [("run", {"cmd": "ls", "depth": float(value)})]})) == []


@styles
@pytest.mark.parametrize("calls", [[], CALLS])
def test_dropped_reasoning(style, calls):
    output, message = turn(style, calls)
    assert codes(chat(output, **message | {"reasoning": None})) == ["text_dropped"]


@pytest.mark.parametrize(
    ("output", "content", "lacking"),
    [
        ("Hi there", "", "Hi there"),
        ("Hi there", "there", "Hi"),
        ("one two one three", "one two three", "one"),
        ("Is 1 <", "Is 1 ", "<"),
        ("tea 🍵", "tea ", "🍵"),
        ("<|channel|>final<|message|>yes", "", "yes"),
    ],
)
def test_dropped_text_is_quoted(output, content, lacking):
    (finding,) = report(chat(output, content)).findings
    assert finding.code == "text_dropped" and finding.message.endswith(repr(lacking))


def test_a_call_with_no_markers():
    output = WRITERS["llama3, bare"](CALLS)
    assert codes(chat(output, calls=CALLS)) == [] and codes(chat(output)) == ["text_dropped"]


def test_text_dropped_after_a_call():
    assert codes(chat(f"{CALL} Done.", calls=[("now", {})])) == ["text_dropped"]


def test_a_call_cut_by_the_limit_and_dropped():
    assert codes(chat('<tool_call>\n{"name": "run", "arguments": {"c', end=None, finish_reason="length")) == [
        "call_dropped"
    ]


def test_a_finish_for_calls_with_none():
    assert codes(chat("", finish_reason="tool_calls", logprobs=None)) == ["call_dropped"]


def test_dropped_text_is_not_shown_as_markup():
    assert [token.part for token in report(chat("<think>hm</think>")).choices[0].tokens][:2] == ["markup", "unknown"]


SOUND = {
    "reasoning opened by the prompt": chat("hm\n</think>\n\nHi\n", "Hi", "hm"),
    "a hidden token within a word": chat("one<|box|>two", "onetwo"),
    "a named stop string": chat("one STOP HERE", "one ", end=None, stop_reason="STOP HERE"),
    "an unnamed stop string": chat("one STOP", "one ", end=None),
    "a stop token that is a word": chat("", "", end="STOP", matched_stop=7),
    "a stop string that was asked for": chat("one", f"one{EOS}", matched_stop=EOS),
    "an EOS with no bytes": chat(["Hi", ""], "Hi", end=None),
    "an EOS that is not a tag": chat("Hi", "Hi", end="[e~["),
    "an EOS spelled out": chat(["<|", "im_end", "|>"], EOS),
    "HTML, with no EOS": chat("<b>Hi</b>", "<b>Hi</b>", end=None),
    "HTML, with no tokens": chat("", "<s>old</s>", logprobs=None),
    "a limit within a header": chat("<|channel|>commentary to=func", end=None, finish_reason="length"),
    "a draft in reasoning": chat(f"<think>say {CALL}?</think>{CALL}", None, f"say {CALL}?", [("now", {})]),
    "markers quoted as code": chat("Use `<think>` or `<tool_call>`", "Use `<think>` or `<tool_call>`"),
    "plain literals": chat("[f(a=1)] {call: to= function}", "[f(a=1)] {call: to= function}"),
    "a value typed by the schema": chat(write_turn("glm47", "", "", [("f", {"a": 12})]), calls=[("f", {"a": "12"})]),
    "an unknown family's headers": chat("<|part>plan\nhm<part|><|part>reply\nHi", "Hi", "hm"),
    "an unknown family's call": chat("Hi<|act|>do f with a:1<|done|>", "Hi", calls=[("f", {"a": 1})]),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_a_sound_server_may_do(name):
    assert codes(SOUND[name]) == []


@pytest.mark.parametrize(
    "end", [EOS, "</s>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "<end_of_turn>", "<turn|>", "[e~[", "<|return|>"]
)
@pytest.mark.parametrize("tokens", [{}, {"logprobs": None}])
def test_eos_in_content(end, tokens):
    assert codes(chat("Hi", f"Hi{end}", end=end, **tokens)) == ["eos_in_content"]


def test_an_eos_that_the_server_went_past():
    assert codes(chat(f"Hi{EOS}more", f"Hi{EOS}more", end=None, finish_reason="length")) == ["eos_in_content"]


@pytest.mark.parametrize(
    ("logprob", "code"),
    [({"logprob": None}, "null_logprobs"), ({}, "null_logprobs"), ({"logprob": 0.9}, "positive_logprobs")],
)
def test_a_logprob_that_is_none(logprob, code):
    reply = chat("Hi there", "Hi there")
    reply["choices"][0]["logprobs"]["content"][1] = {"token": " there", **logprob}
    assert codes(reply) == [code]


def test_an_empty_list_of_logprobs():
    assert codes(chat("Hi", "Hi", logprobs={"content": []})) == ["missing_logprobs"]
