"""The short cuts on the way to a long prompt give what the plain way gives."""

import json

import fastokens
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError

from support import models
from support.encoding import check_own_ids, long_texts
from support.processes import HELLO
from tokenkeep_frontend.model.model import Model
from tokenkeep_frontend.model.packed import as_json, pack
from tokenkeep_frontend.model.renderers.quick_jinja import QuickJinja
from tokenkeep_frontend.settings import ModelSettings

LONG = "some tea, " * 500


def load(folder):
    return Model(str(folder), ModelSettings(trust_remote_code=True))


@pytest.fixture(scope="module", params=[models.byte_level, models.sentencepiece])
def any_model(request, tmp_path_factory):
    return load(request.param(tmp_path_factory.mktemp("model")))


@given(data=st.data(), special=st.booleans())
def test_long_text_gets_the_models_own_ids(any_model, data, special):
    check_own_ids(any_model, data.draw(long_texts(any_model)), special)


def test_long_text_does_not_reach_the_slow_encoder(folder, monkeypatch):
    model = load(folder)
    own = model.tokenizer.encode(LONG)
    monkeypatch.setattr(type(model.tokenizer), "encode", None)
    assert model.encoder.encode(LONG) == own
    assert model.encoder.name.startswith("fastokens")


def test_an_encoder_that_differs_at_load_is_not_used(folder, tmp_path, monkeypatch):
    other = models.byte_level(tmp_path, corpus=["other words, " * 9]) / "tokenizer.json"

    class Other:
        from_json_str = staticmethod(lambda _, real=fastokens.Tokenizer: real.from_json_str(other.read_text()))

    monkeypatch.setattr(fastokens, "Tokenizer", Other)
    model = load(folder)
    assert model.encoder.name.endswith("since fastokens gives other IDs for this tokenizer")
    check_own_ids(model, LONG, special=False)


def test_a_python_tokenizer_does_its_own_work(tmp_path):
    name = load(models.tiktoken_class(tmp_path)).encoder.name
    assert name == "TiktokenTokenizer, since fastokens needs a tokenizer.json"


@pytest.mark.parametrize("largest", [0, 9, 2**18 - 1, 2**18, 2**20 - 1, 2**20, 2**32 - 1])
@pytest.mark.parametrize("count", [0, 5000])
def test_packed_ids_as_json(count, largest):
    ids = [largest, *(n * 53 % (largest + 1) for n in range(count)), largest]
    assert json.loads(as_json(pack(ids))) == ids


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].__class__.__name__ }}",
        "{{ messages[0].content.upper() }}{{ messages[0].content.__class__.__mro__ }}",
        "{{ messages[0].get('role') }}{{ messages[0].pop('role') }}",
        "{{ messages.index(messages[0]) }}{{ messages.append(1) }}",
        "{% for _ in 'ab' %}{{ '{0.__class__.__name__}'.format(messages) }}{% endfor %}",
    ],
)
def test_the_quick_template_is_still_in_a_sandbox(any_model, source):
    with pytest.raises(SecurityError):
        any_model.tokenizer.apply_chat_template(HELLO, chat_template=source, tokenize=False)
    quick = QuickJinja(any_model.tokenizer, source)
    for _ in "before", "after it has remembered what is allowed":
        with pytest.raises(SecurityError):
            quick.render(HELLO, None, {})
