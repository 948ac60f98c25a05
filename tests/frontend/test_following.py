"""Following the engine's limits and flags, and tokenizing as it does."""

import json

import pytest
import transformers.utils
from tokenizers import Tokenizer, pre_tokenizers

from support import frontend, models
from support.engine import Engine
from support.frontend import ApiError, CommandError, load
from support.processes import HELLO


def meet(engine, **settings):
    """The model, and the warnings as one text."""

    with engine:
        model = frontend.meet(engine, **settings)
    return model, "\n".join(model.warnings)


def engine_with(folder, **settings):
    engine = Engine(folder)
    engine.settings |= settings
    return engine


def text_of(model, **fields):
    return model.decode(model.prompt(messages=HELLO, **fields))


@pytest.mark.parametrize("given", [False, True], ids=["the engine's model", "--model"])
def test_the_engines_template_variables_and_sampling_defaults_are_followed(folder, tmp_path, given):
    (template := tmp_path / "theirs.jinja").write_text("\n{{ messages[0].content }}\\n{{ mood }} {{ tone }}\n")
    variables = {"mood": "calm", "tone": "dry"}
    engine = engine_with(
        folder, chat_template=str(template), default_chat_template_kwargs=variables, sampling_defaults="openai"
    )
    model, warnings = meet(engine, model=str(folder) if given else None)
    assert (text_of(model, chat_template_kwargs={"tone": "warm"}), warnings) == ("Hello\ncalm warm", "")
    assert model.sent(messages=HELLO)["sampling_params"].keys() == {"max_new_tokens"}


def test_our_own_template_flag_wins(folder, tmp_path):
    (ours := tmp_path / "ours.jinja").write_text("ours: {{ messages[0].content }}")
    model, warnings = meet(engine_with(folder, chat_template="chatml"), chat_template=str(ours))
    assert (text_of(model), warnings) == ("ours: Hello", "")


def test_the_engines_revision_is_loaded(folder, monkeypatch):
    revisions, find = {}, transformers.utils.cached_file

    def watching(source, name, **options):
        revisions[name] = options["revision"]
        return find(source, name, **options)

    monkeypatch.setattr(transformers.utils, "cached_file", watching)
    meet(engine_with(folder, revision="step-100"))
    assert {"config.json", "generation_config.json"} <= revisions.keys() and set(revisions.values()) == {"step-100"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chat_template": "/on/another/host.jinja"}, "pass --chat-template"),
        ({"chat_template": "chatml"}, "pass --chat-template"),
        ({"default_chat_template_kwargs": {"chat_template": "x"}}, "is not followed"),
        ({"version": "0.5.9.post1"}, "the oldest that works"),
        ({"version": "0.5.18"}, "weight_versions may be wrong"),
        ({"admin_api_key": "<redacted>"}, "--backend-admin-key"),
        ({"incremental_streaming_output": False}, "--incremental-streaming-output"),
    ],
)
def test_what_cannot_be_followed_is_said_at_start(folder, settings, words):
    assert words in meet(engine_with(folder, **settings))[1]


@pytest.mark.parametrize("version", ["1.0.1", "0.5.19", "0.0.0.dev1+g1234"])
def test_a_recent_engine_gets_no_warning(folder, version):
    assert meet(engine_with(folder, version=version))[1] == ""


def test_what_the_engine_would_refuse_as_too_long_is_refused_here(folder):
    speculating = {"speculative_algorithm": "EAGLE3", "speculative_eagle_topk": 2, "speculative_num_steps": 5}
    engine = engine_with(folder, max_req_input_len=60, speculative_num_draft_tokens=4, **speculating)
    engine.context = 100
    model, _ = meet(engine, max_model_len=1000)
    assert model.jobs(input_ids=[1] * 59, max_tokens=31)[0].room == 31
    for fields in {"input_ids": [1] * 59, "max_tokens": 32}, {"input_ids": [1] * 60}:
        with pytest.raises(ApiError, match="context length"):
            model.jobs(**fields)


@pytest.mark.parametrize(
    ("settings", "capacity"),
    [
        ({"max_req_len": 80}, 80),
        ({"max_req_len": 120}, 100),
        ({"speculative_num_draft_tokens": 4}, 100),
        ({"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12}, 88),
        ({"speculative_algorithm": "STANDALONE", "speculative_num_draft_tokens": 4, "max_req_len": 80}, 76),
    ],
)
def test_the_limit_is_the_engines_own_less_its_drafts(folder, settings, capacity):
    engine = engine_with(folder, **settings)
    engine.context = 100
    model, _ = meet(engine)
    assert model.jobs(input_ids=[1] * 10, max_tokens=capacity - 10)[0].room == capacity - 10
    with pytest.raises(ApiError, match="context length"):
        model.jobs(input_ids=[1] * 10, max_tokens=capacity - 9)


def test_a_shorter_context_by_flag_bounds_a_reply_without_a_limit(folder):
    model, _ = meet(Engine(folder), max_model_len=50)
    assert model.sent(input_ids=[1] * 20)["sampling_params"]["max_new_tokens"] == 30


def test_other_splits_are_told_of_and_other_markers_refused(folder, model):
    def by_characters(text):
        return [token for character in text for token in model.encode(character)]

    assert "tokenize text differently" in meet(Engine(folder, tokenize=by_characters))[1]
    assert "tokenize text differently" in meet(Engine("/far/away", tokenize=by_characters), model=str(folder))[1]
    with pytest.raises(CommandError, match="differs from the engine's"):
        meet(Engine("/far/away", tokenize=lambda text: [*model.encode(text)[:-1], 0]), model=str(folder))


def test_an_engine_that_adds_a_bos_or_builds_another_chat_is_told_of(folder, model):
    assert "from token 0" in meet(Engine(folder, tokenize=lambda text: [1, *model.encode(text)]))[1]
    engine = Engine(folder, tokenize=model.encode)
    engine.chat_ids = [1, 2]
    assert "builds another prompt" in meet(engine)[1]


def with_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return load(folder)


def test_a_class_in_the_config_does_not_replace_the_files_pre_tokenizer(tmp_path):
    path, text = models.byte_level(tmp_path, corpus=["\n\n1. a 12 12 12"] * 9) / "tokenizer.json", "a\n\n1. 12"
    own = Tokenizer.from_file(str(path))
    own.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), own.pre_tokenizer])
    own.save(str(path))
    assert with_config(tmp_path, tokenizer_class="GPT2Tokenizer").encode(text) == own.encode(text).ids


@pytest.mark.parametrize("wanted", [True, False])
def test_a_bos_that_only_the_config_asks_for(tmp_path, wanted):
    """As DeepSeek ships it: a byte-level tokenizer.json under Llama's class."""
    folder = models.byte_level(tmp_path)
    plain = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("one two").ids
    model = with_config(folder, tokenizer_class="LlamaTokenizerFast", bos_token="<|box|>", add_bos_token=wanted)
    assert model.encode("one two", add_special_tokens=True) == [model.tokenizer.bos_token_id] * wanted + plain
    assert model.encode("one two") == plain
