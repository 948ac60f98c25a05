"""Our grammars for every format, in the real XGrammar."""

import re
from functools import cache

import pytest
import xgrammar

from support import made_up, made_up_series, models
from support.frontend import load
from support.processes import HELLO
from support.writers import WRITERS, parsers_of, write_turn
from tokenkeep.declarations import markers_of
from tokenkeep.families import REASONING_FORMATS, TOOL_FORMATS

STYLES = [
    style
    for style in WRITERS
    if not re.search("name last|quoted|recipient first|as JSON|(llama3|pythonic|seed_oss)$", style)
]
TOKEN = re.compile(r"\]<\]minimax\[>\[|｜DSML｜|<[^<> DS]+>|<\|\w+\|>|\[[A-Z_/]+\]")
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "mode": {"anyOf": [{"$ref": "#/$defs/Mode"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}},
    },
    "required": ["text", "mode"],
    "additionalProperties": False,
    "$defs": {"Mode": {"enum": ["fast", "slow"]}},
}
TOOLS = [models.TOOLS[0], {"type": "function", "function": {"name": "say", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module", params=STYLES)
def styled(request, tmp_path_factory):
    names = parsers_of(request.param)
    literals = markers_of(TOOL_FORMATS[names["tool_call_parser"]], REASONING_FORMATS[names["reasoning_parser"]])
    markers = sorted({token for marker in literals for token in TOKEN.findall(marker.decode())})
    call = WRITERS[request.param]([("NAME", {"text": "TEXT"})])
    call = call.replace("NAME", "{{ call.function.name }}").replace("TEXT", "{{ call.function.arguments.text }}")
    template = "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}"
    template += (call if request.param.startswith("mistral") else "") + "{% endfor %}{% endfor %}<|im_start|>"
    folder = models.byte_level(tmp_path_factory.mktemp("model"), markers=markers, template=template)
    return request.param, load(folder, **names)


@cache
def compiler_for(model):
    """One for all of a model's grammars, as in an engine, so that what it caches for one can spoil another."""
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(model.tokenizer, vocab_size=models.VOCAB_SIZE)
    )


def without_eos(output):
    return output.removesuffix("<|call|>").removesuffix("<|eot|>")


def accepts(model, output, **fields):
    """Whether the masks that an engine samples under allow this text, or these IDs."""
    grammar = model.sent(messages=HELLO, **{"tools": TOOLS, **fields})["sampling_params"]["structural_tag"]
    matcher = xgrammar.GrammarMatcher(compiler_for(model).compile_structural_tag(grammar))
    ids = model.encode(without_eos(output)) if isinstance(output, str) else output
    mask = xgrammar.allocate_token_bitmask(1, models.VOCAB_SIZE)
    for token in [*ids, model.tokenizer.eos_token_id]:
        matcher.fill_next_token_bitmask(mask)
        if not int(mask[0, token // 32]) >> token % 32 & 1:
            return False
        assert matcher.accept_token(token)
    return True


def test_the_grammar_admits_the_models_own_writing_and_no_other(styled):
    style, model = styled
    call = ("say", {"text": "a <b>", "mode": "fast", "flags": [True]})
    one, two = (write_turn(style, "hm", "", [call] * count) for count in (1, 2))
    answer = write_turn(style, "hm", "No.", []).removesuffix("<|end|>").removesuffix("<|eom|>")
    json_answer = answer.replace("No.", '{"a": 1}')
    assert accepts(model, json_answer, tools=[], response_format={"type": "json_object"})
    assert accepts(model, one, tool_choice="required") and accepts(model, one, parallel_tool_calls=False)
    assert accepts(model, two, tool_choice="required") == (style not in ("gpt-oss", "llama3, bare"))
    assert not accepts(model, two, parallel_tool_calls=False)
    assert accepts(model, answer, parallel_tool_calls=False) and not accepts(model, answer, tool_choice="required")
    assert not accepts(model, one.replace("fast", "rash"), tool_choice="required")
    assert not accepts(model, one, tool_choice={"type": "function", "function": {"name": "now"}})


def test_a_forced_marker_is_its_token_and_cannot_be_spelled_out(styled):
    style, model = styled
    ids = model.encode(without_eos(write_turn(style, "", "", [("say", {"text": "a", "mode": "fast"})])))
    assert accepts(model, ids, tool_choice="required")
    for position in (position for position, token in enumerate(ids) if token in model.vocabulary.added):
        spelled = [token for letter in model.decode([ids[position]]) for token in model.encode(letter)]
        assert not accepts(model, ids[:position] + spelled + ids[position + 1 :], tool_choice="required")


def output_of(model, **fields):
    """A turn as the model's own template writes it, without its EOS."""
    turn = {"role": "assistant", "reasoning_content": "hm", **fields}
    written = model.tokenize(messages=[*HELLO, turn], tools=TOOLS, add_generation_prompt=False)["tokens"]
    return written[len(model.prompt(messages=HELLO, tools=TOOLS)) : -1]


def check_learnt(model):
    call = {"id": "a1", "function": {"name": "say", "arguments": {"text": "a b", "mode": "fast"}}}
    one, two = (output_of(model, tool_calls=[call, call | {"id": "a2"}][:count]) for count in (1, 2))
    answer = output_of(model, content='{"a": 1}')
    assert accepts(model, answer, tools=[], response_format={"type": "json_object"})
    assert accepts(model, one, tool_choice="required") and not accepts(model, answer, tool_choice="required")
    assert not accepts(model, two, parallel_tool_calls=False)
    assert not accepts(model, model.decode(one).replace("fast", "rash"), tool_choice="required")
    return accepts(model, two, tool_choice="required")


@pytest.mark.parametrize("layout", [{}, {"gap": "\n"}, {"prompted": "<|muse|>"}], ids=["plain", "gap", "prompted"])
@pytest.mark.parametrize("shape", made_up_series.CALLS)
def test_a_call_can_be_forced_in_a_learnt_series(tmp_path, shape, layout):
    takes_two = check_learnt(load(made_up_series.build(tmp_path, made_up_series.CALLS[shape], **layout)))
    assert takes_two == (shape != "a recipient")


@pytest.mark.parametrize("shape", made_up.SHAPES)
def test_a_call_can_be_forced_in_a_learnt_format(tmp_path, shape):
    assert check_learnt(load(made_up.build(tmp_path, **made_up.SHAPES[shape])))


DEEP = {
    "type": "object",
    "properties": {
        "count": {"type": "integer"},
        "dry": {"type": "boolean"},
        "free": {},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}},
    },
    "$defs": {
        "Step": {
            "type": "object",
            "properties": {"cmd": {"type": "string"}, "then": {"$ref": "#/$defs/Step"}},
            "required": ["cmd"],
        }
    },
}


@pytest.mark.parametrize(
    ("arguments", "fits"),
    [
        ({}, True),
        ({"dry": True, "free": "x"}, True),
        ({"count": 1, "steps": [{"cmd": "a", "then": {"cmd": "b"}}, {"cmd": "c"}]}, True),
        ({"count": "one"}, False),
        ({"steps": [{"then": {"cmd": "b"}}]}, False),
    ],
)
def test_values_are_held_to_their_schemas_at_every_depth(styled, arguments, fits):
    style, model = styled
    tools = [{"type": "function", "function": {"name": "go", "parameters": DEEP}}]
    assert accepts(model, write_turn(style, "", "", [("go", arguments)]), tools=tools, tool_choice="required") == fits
