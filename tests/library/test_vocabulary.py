import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support import models
from tokenkeep import Vocabulary


@pytest.fixture(scope="module", params=[models.byte_level, models.sentencepiece, models.tiktoken_class])
def loaded(request, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(request.param(tmp_path_factory.mktemp("model")), trust_remote_code=True)
    return tokenizer, Vocabulary.from_tokenizer(tokenizer, eos=[7])


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_the_table_gives_back_the_bytes_that_were_encoded(loaded, text):
    tokenizer, vocabulary = loaded
    text = f"<|im_start|> tea🍵<think>{text}"
    assert vocabulary.join(tokenizer.encode(text)) == text.encode()


def test_added_special_and_eos_tokens_are_told_apart(loaded):
    tokenizer, vocabulary = loaded
    (think,), (end,) = tokenizer.encode("<think>"), tokenizer.encode("<|im_end|>")
    assert think in vocabulary.added - vocabulary.special
    assert end in vocabulary.special
    assert vocabulary.eos == {end, 7}
    assert vocabulary.join([models.VOCAB_SIZE - 1]) == b""


def test_a_tokenizer_without_exact_bytes_is_refused_by_name(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(models.wordpiece(tmp_path / "lossy"))
    with pytest.raises(ValueError, match=r"cannot represent the tokenizer of .*lossy"):
        Vocabulary.from_tokenizer(tokenizer)
