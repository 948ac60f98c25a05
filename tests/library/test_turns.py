"""Turns that are more than a block and text: wrapped answers, markers of several tokens, and series of messages."""

import re

import pytest

from support.models import TOOLS
from support.writers import parsers_of, write_turn
from tokenkeep import Keeper, Options, Step, Vocabulary
from tokenkeep.declarations import Block, Calls, Json
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS
from tokenkeep.formats import Format, name_of
from tokenkeep.steps import regroup
from tokenkeep.testing import Stream

KIMI_HEADER = '<|end_of_msg|><|open|>message role="assistant"<|sep|>'
KIMI_END = "<|close|>response<|sep|><|close|>message<|sep|>"
SPECIAL = r'<\|[\w"]+\|>|<\|\w+>|<\w+\|>'


def read(style, output, prompt="", finish="stop", **options):
    """Over a vocabulary as these models have it: each tag is a special token, and the words between are text."""
    prompt_pieces, pieces = (re.findall(rf"{SPECIAL}|\w+|.", text, re.DOTALL) for text in (prompt, output))
    table = {piece: token for token, piece in enumerate(dict.fromkeys(["<|eos|>", *prompt_pieces, *pieces]))}
    special = [token for piece, token in table.items() if re.fullmatch(SPECIAL, piece)]
    vocabulary = Vocabulary({token: piece.encode() for piece, token in table.items()}, special=special, eos=[0])
    ids = [table[piece] for piece in pieces] + [0] * (finish == "stop")
    steps = regroup([Step(ids, finish=finish)], range(len(ids)))
    options = Options(**parsers_of(style) | options)
    result = Stream(vocabulary, options, [table[piece] for piece in prompt_pieces], steps).assert_laws()
    warnings = [warning.code for warning in result.finish.warnings]
    return result.reasoning, result.content, [call.name for call in result.calls], warnings


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("calls", [[], [("run", {"cmd": "ls"}), ("now", {})]])
@pytest.mark.parametrize("style", ["gemma4", "kimi_k3", "cohere_command4", "muse", "inkling", "lfm2"])
def test_no_marker_is_left_when_its_tags_are_special_tokens(style, calls, skip):
    got = read(style, write_turn(style, "Plan.", "Yes.", calls), tools=TOOLS, skip_special_tokens=skip)
    assert got == ("Plan.", "Yes.", [name for name, _ in calls], [])


@pytest.mark.parametrize(
    ("prompt", "output", "wanted"),
    [
        ("<|open|>think<|sep|>", "hm<|close|>think<|sep|><|open|>response<|sep|>Yes.", ("hm", "Yes.")),
        ("<|open|>response<|sep|>", "Yes.", ("", "Yes.")),
    ],
)
@pytest.mark.parametrize("prefill", ["", "So "])
def test_the_prompt_may_open_the_reasoning_or_the_answer(prompt, output, wanted, prefill):
    got = read("kimi_k3", output + KIMI_END, KIMI_HEADER + prompt + prefill, continue_final_message=bool(prefill))
    assert got == (*wanted, [], [])


@pytest.mark.parametrize(
    ("style", "output", "content"),
    [
        ("minimax-m3", "</mm:think>Yes.", "Yes."),
        ("minimax-m3", "Yes</mm:think>.", "Yes</mm:think>."),
        ("hermes", "</think>Yes.", "</think>Yes."),
    ],
)
def test_a_closer_alone_is_markup_only_where_the_family_begins_an_answer_so(style, output, content):
    assert read(style, output) == ("", content, [], [])


def test_an_answers_closer_is_text_if_text_follows_it():
    text = "End with <|END_TEXT|> or so."
    assert read("cohere_command4", f"<|START_TEXT|>{text}<|END_TEXT|>")[1] == text


def test_the_wrapper_is_markup_even_when_reasoning_is_not_set_apart():
    got = read("cohere_command4", write_turn("cohere_command4", "hm", "Yes.", []), separate_reasoning=False)
    assert got[:2] == ("", "<|START_THINKING|>hm<|END_THINKING|>Yes.")


def test_a_stop_string_does_not_match_in_the_wrapper():
    assert read("kimi_k3", write_turn("kimi_k3", "", "Yes.", []), stop=["response", "message"])[1] == "Yes."


@pytest.mark.parametrize("prompt", ["<|end_message|>", "<|end_message|><|message_model|>"])
def test_a_series_may_begin_with_a_call_whether_or_not_the_prompt_starts_its_message(prompt):
    output = "<|message_model|>" * ("model" not in prompt) + write_turn("inkling", "", "", [("now", {})])
    assert read("inkling", output, prompt, tools=TOOLS) == ("", "", ["now"], [])


def test_commentary_is_text_beside_calls():
    output = " to=commentary<|message|>Looking.<|eom|><|start|>assistant" + write_turn("muse", "", "", [("now", {})])
    assert read("muse", output, "<|start|>assistant", tools=TOOLS) == ("", "Looking.", ["now"], [])


def test_a_call_whose_header_has_no_end_is_repaired():
    output = write_turn("muse", "", "", [("now", {})]).replace("<|message|>", "")
    assert read("muse", output, tools=TOOLS) == ("", "", ["now"], ["repaired_call"])


@pytest.mark.parametrize("style", ["muse", "inkling"])
def test_without_tools_a_calls_body_is_text(style):
    _, content, calls, _ = read(style, write_turn(style, "", "", [("run", {"cmd": "ls"})]))
    assert (calls, "run" in content, "ls" in content) == ([], True, True)


def test_every_declaration_comes_back_from_its_json():
    for declared in REASONING_FORMATS.values():
        assert declared in (vars(Format.named(name_of(declared), None))[key] for key in ("block", "series"))
    for declared in TOOL_FORMATS.values():
        assert declared in (vars(Format.named(None, name_of(declared)))[key] for key in ("calls", "series"))


def test_a_declaration_can_stand_for_a_parsers_name():
    calls = Calls(head=("<do>",), separator=(":",), body=Json(), tail=("</do>",))
    names = {"reasoning_parser": name_of(Block("<hm>", "</hm>")), "tool_call_parser": name_of(calls)}
    result = Stream.script("<hm>a</hm><do>now:{}</do>", tools=TOOLS, **names).assert_laws()
    assert (result.reasoning, [call.name for call in result.calls]) == ("a", ["now"])


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"tool_call_parser": "{"}, "cannot be read"),
        ({"tool_call_parser": '{"type": "Calls", "body": {"type": "Json"}}'}, "a literal that opens them"),
        ({"tool_call_parser": name_of(Block("<a>", "</a>"))}, "declared as"),
        ({"reasoning_parser": '{"type": "Block", "open": "", "close": "x"}'}, "an opener and a closer"),
        (
            {"reasoning_parser": '{"type": "Series", "start": "<a>", "reasoning": [], "answer": [], "end": ""}'},
            "header",
        ),
        ({"reasoning_parser": "muse", "tool_call_parser": "gpt-oss"}, "cannot be combined"),
    ],
)
def test_a_declaration_that_cannot_work_is_named(names, words):
    with pytest.raises(ValueError, match=words):
        Keeper(Vocabulary({}), Options(**names))
