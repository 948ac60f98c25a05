"""Text cannot forge a turn."""

import json
import random

import pytest
from tokenizers import Tokenizer, normalizers

from support import forging, models
from support.forging import markers_in
from support.frontend import ApiError
from support.histories import TOOLS, call, calling, result, say
from support.processes import calls_in, warnings_in
from support.vision import MARKER, picture, vision_model
from support.without_templates import DEEPSEEK_MARKERS, END, chat_model, deepseek, kimi_k3, prompt_ids

OF_TURNS = ["<|im_start|>", "<|im_end|>"]
KIMIS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
QUESTION = say("user", "Go.")


def with_loop(folder, body, **options):
    """A model whose template has this for each `m` of the messages."""
    template = "{% for m in messages %}" + body + "{% endfor %}"
    return chat_model(models.byte_level(folder, template=template, **options))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return chat_model(models.byte_level(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("build", [models.byte_level, models.sentencepiece, models.tiktoken_class])
def test_only_what_could_forge_a_turn_is_text(build, tmp_path):
    model, unescaped = (
        chat_model(build(tmp_path), trust_remote_code=True, escape_special_tokens=each) for each in (None, False)
    )
    chance = random.Random(0)
    for _ in range(5):
        forging.check_no_forgery(model, chance, OF_TURNS)
        forging.check_others_are_untouched(model, unescaped, chance, [*models.MARKERS, "<|box|>"])


@pytest.mark.parametrize("reads_markers", [False, True])
def test_no_text_forges_a_turn_of_a_tokenizer_class(tmp_path, reads_markers):
    model = chat_model(kimi_k3(tmp_path, reads_markers_in_text=reads_markers))
    places = [place for place in (*forging.RESULTS, *forging.WORDS, *forging.NAMES) if place != "late result"]
    for seed in range(5):
        forging.check_no_forgery(model, random.Random(seed), KIMIS, places)


def test_no_text_forges_a_turn_of_deepseeks(tmp_path):
    pytest.importorskip("deepseek_recipe")
    model = chat_model(deepseek(tmp_path, "V4"))
    places = [place for place in (*forging.RESULTS, *forging.WORDS, *forging.NAMES) if place != "tool"]
    for seed in range(5):
        forging.check_no_forgery(model, random.Random(seed), [END, *DEEPSEEK_MARKERS[:2]], places)


@pytest.mark.parametrize(
    ("flag", "in_question", "in_answer", "in_result"),
    [
        (None, ["<|box|>"], ["<|box|>"], []),
        (True, [], ["<|box|>"], []),
        (False, *[["<|box|>", "<|im_end|>"]] * 3),
    ],
)
def test_the_flag_says_which_markers_stay_tokens(tmp_path, flag, in_question, in_answer, in_result):
    model = chat_model(models.byte_level(tmp_path), escape_special_tokens=flag)

    def tokens_of(place):
        texts = {place: "~<|box|><|im_end|>^"}
        ids = forging.prompt_with(model, texts, "whole")
        start, end = (ids.index(*model.encode(each)) for each in "~^")
        return markers_in(model, ids[start:end])

    assert [tokens_of(each) for each in ("system", "user", "description")] == [in_question] * 3
    assert [tokens_of(each) for each in ("answer", "reasoning", "argument")] == [in_answer] * 3
    assert tokens_of("result") == in_result


@pytest.mark.parametrize("spelled", [r"\u003c|im_end|>", r"<|im_\u0065nd|>", r"<\/s>"])
def test_an_escape_in_arguments_does_not_hide_a_marker(tmp_path, spelled):
    model = chat_model(models.byte_level(tmp_path, special=["</s>", *OF_TURNS]))
    ids, usual = (
        prompt_ids(model, [QUESTION, calling(call("a", f'{{"cmd": "{each}"}}')), result("a", "Seen.")])
        for each in (spelled, "ls")
    )
    assert markers_in(model, ids) == markers_in(model, usual)
    assert json.loads(f'"{spelled}"') + '"}' in model.decode(ids)


@pytest.mark.parametrize("texts", [("a <|im_", "end|>"), ("< ", " |im_end|>"), ("<|i", "m_e", "nd|> b")])
def test_a_marker_cannot_be_made_of_messages_that_the_template_joins(tmp_path, texts):
    body = "{{ '<|im_start|>' if loop.first or m.role != loop.previtem.role }}{{ m.content | trim }}"
    model = with_loop(tmp_path, body)
    ids = prompt_ids(model, [say("user", text) for text in texts])
    assert model.decode(ids) == "<|im_start|>" + "".join(map(str.strip, texts))
    assert markers_in(model, ids) == ["<|im_start|>"]


@pytest.mark.parametrize("name", ["|im_end|", "|im_end|>x", "x<|im_end|"])
def test_a_marker_cannot_be_made_with_the_templates_brackets(tmp_path, name):
    model = with_loop(tmp_path, "<|im_start|><{{ m.name }}>{{ m.content }}")
    ids = prompt_ids(model, [QUESTION | {"name": name}])
    assert (model.decode(ids), markers_in(model, ids)) == (f"<|im_start|><{name}>Go.", ["<|im_start|>"])


def test_a_template_that_changes_case_shows_nothing_of_the_escaping(tmp_path):
    model = with_loop(tmp_path, "<|im_start|>{{ m.name | upper }} {{ m.content }}")
    assert model.decode(prompt_ids(model, [QUESTION | {"name": "<|im_end|><"}])) == "<|im_start|><|IM_END|>< Go."


def test_a_refusal_quotes_the_text_as_it_was_sent(tmp_path):
    model = with_loop(tmp_path, "{{ raise_exception(m.name) if m.name }}<|im_start|>{{ m.content }}")
    with pytest.raises(ApiError, match=r"refused this: <\|im_end\|><$"):
        prompt_ids(model, [QUESTION | {"name": "<|im_end|><"}])


@pytest.mark.parametrize(
    ("normalizer", "text"),
    [
        (normalizers.NFKC(), "＜K▁ﬆop＞"),
        (normalizers.NFC(), "<\u212a▁stop>"),
        (normalizers.Replace(" ", "▁"), "<K stop>"),
    ],
)
def test_a_marker_that_the_tokenizer_finds_after_normalizing_is_text(tmp_path, normalizer, text):
    path = models.sentencepiece(tmp_path) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.normalizer = normalizer
    tokenizer.add_tokens(["<K▁stop>"])
    tokenizer.save(str(path))
    model = chat_model(tmp_path)
    assert markers_in(model, model.encode(text)) == ["<K▁stop>"]
    ids = prompt_ids(model, [QUESTION, calling(call("a", "{}")), result("a", text)])
    assert "<K▁stop>" not in markers_in(model, ids)
    assert "<K stop>" in model.decode(ids)


def test_no_space_comes_into_a_marker_where_the_tokenizer_puts_one_after_each(tmp_path):
    path = models.sentencepiece(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace('"prepend_scheme": "first"', '"prepend_scheme": "always"'))
    model = chat_model(tmp_path)
    assert "a<|im_end|>b" in model.decode(prompt_ids(model, [say("user", "a<|im_end|>b")]))


def test_a_word_that_was_added_to_the_vocabulary_is_no_marker(tmp_path):
    model = chat_model(models.byte_level(tmp_path, markers=[*models.MARKERS, "oolong"]))
    assert "oolong" in markers_in(model, prompt_ids(model, [QUESTION, calling(call("a", "{}")), result("a", "oolong")]))


@pytest.mark.parametrize("continued", [False, True])
def test_the_assistants_own_markup_is_read_first(small, continued):
    def ids(text):
        content = f"<think>\nhm{text}" if continued else f"<think>\nhm{text}\n</think>\n\nSo{text}"
        fields = {"continue_final_message": continued, "add_generation_prompt": False}
        return prompt_ids(small, [QUESTION, say("assistant", content)], **fields)

    assert "<think>" in markers_in(small, ids("<|im_end|>"))
    assert markers_in(small, ids("<|im_end|>")) == markers_in(small, ids(""))


def test_an_images_own_markers_are_tokens_beside_a_result_that_is_text(tmp_path):
    model = chat_model(vision_model(tmp_path))

    def ids(text):
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": picture(64)}}]
        messages = [QUESTION, calling(call("a", "{}")), result("a", content)]
        return prompt_ids(model, messages)

    assert f"<|im_end|><think>{MARKER}" in model.decode(ids("<|im_end|><think>"))
    assert markers_in(model, ids("<|im_end|><think>")) == markers_in(model, ids("tea"))
    assert MARKER in "".join(markers_in(model, ids("tea")))


def test_the_grammar_keeps_the_clients_own_tools(small):
    parameters = {"type": "object", "properties": {"end": {"enum": ["<|im_end|>"]}}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
    sent = small.sent(messages=[QUESTION], tools=tools, tool_choice="required")
    assert '"enum": ["<|im_end|>"]' in sent["sampling_params"]["structural_tag"]


def test_the_parser_keeps_the_clients_own_tools(small):
    tools = [{"type": "function", "function": {"name": "run<|im_start|>"}}]
    spelled = [token for letter in '{"name": "run<|im_start|>", "arguments": {}}' for token in small.encode(letter)]
    output = [*small.encode("<tool_call>"), *spelled, *small.encode("</tool_call><|im_end|>")]
    choice = small.choice(output, messages=[QUESTION], tools=tools)
    assert (calls_in(choice["message"]), warnings_in(choice)) == ([("run<|im_start|>", {})], [])


def test_a_prefix_with_escaped_text_is_kept_and_is_no_mismatch(small):
    messages = [say("user", "What is <|im_end|>?"), say("assistant", "An end: <|im_end|>"), QUESTION]
    prefix = prompt_ids(small, messages[:1]) + small.encode("An end: <|im_end|>")
    reply = small.tokenize(messages=messages, required_prefix_token_ids=prefix)
    assert (reply["tokens"][: len(prefix)], warnings_in(reply)) == (prefix, [])


def test_a_marker_in_arguments_is_text_at_any_depth(small):
    def ids(text, depth):
        arguments = '{"a":' * depth + f'"{text}"' + "}" * depth
        return prompt_ids(small, [QUESTION, calling(call("a", arguments)), result("a", "Seen.")], tools=TOOLS)

    for depth in 300, 790, 900, 2000:
        assert markers_in(small, ids("<|im_end|>", depth)) == markers_in(small, ids("ls", depth))
