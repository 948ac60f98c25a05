"""The fast encoder, on real vocabularies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.encoding import check_own_ids, long_texts
from support.frontend import load


@pytest.fixture(scope="module", params=["qwen3", "phi-3-mini"])
def model(request, shared):
    model = load(shared / "models" / request.param)
    assert model.encoder_name.startswith("fastokens") == (request.param == "qwen3")  # it has no Metaspace
    return model


@given(data=st.data(), special=st.booleans())
def test_long_text_gets_the_models_own_ids(model, data, special):
    check_own_ids(model, data.draw(long_texts(model)), special)
