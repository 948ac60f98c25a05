"""The short cuts on the way to a long prompt give what the plain way gives."""

import fastokens
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError

from support import models
from support.encoding import check_own_ids, long_texts
from support.frontend import ApiError, load
from support.processes import HELLO

LONG = "some tea, " * 500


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
    assert model.encode(LONG) == own
    assert model.encoder_name.startswith("fastokens")


def test_an_encoder_that_differs_at_load_is_not_used(folder, tmp_path, monkeypatch):
    other = models.byte_level(tmp_path, corpus=["other words, " * 9]) / "tokenizer.json"

    class Other:
        from_json_str = staticmethod(lambda _, real=fastokens.Tokenizer: real.from_json_str(other.read_text()))

    monkeypatch.setattr(fastokens, "Tokenizer", Other)
    model = load(folder)
    assert model.encoder_name.endswith("since fastokens gives other IDs for this tokenizer")
    check_own_ids(model, LONG, special=False)


def test_a_python_tokenizer_does_its_own_work(tmp_path):
    name = load(models.tiktoken_class(tmp_path), trust_remote_code=True).encoder_name
    assert name == "TiktokenTokenizer, since fastokens needs a tokenizer.json"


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
def test_a_template_runs_in_a_sandbox(tmp_path, source):
    model = load(models.byte_level(tmp_path, template=f"{{% if tries %}}{source}{{% endif %}}{models.TEMPLATE}"))
    with pytest.raises(SecurityError) as theirs:
        model.tokenizer.apply_chat_template(HELLO, tokenize=False, tries=True)
    for _ in "before", "after it has remembered what is allowed":
        with pytest.raises(ApiError) as ours:
            model.prompt(messages=HELLO, chat_template_kwargs={"tries": True})
        assert str(theirs.value) in ours.value.message
