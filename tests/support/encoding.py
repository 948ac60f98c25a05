"""Text on which two encoders may differ, and the check that ours gives a tokenizer's own IDs."""

from hypothesis import strategies as st

_FRAGMENTS = ["tea", " tea", "'s", "'LL", "12345", "\n", "\r\n", " ", "   ", "\t", "e\u0301", "茶", "🍵", "▁", "<0x41>"]


def long_texts(model):
    """Longer than what the model's own tokenizer keeps for itself. Parts repeat, so the cache is used."""
    markers = [model.vocabulary.pieces[token].decode() for token in sorted(model.vocabulary.added)]
    part = st.sampled_from(_FRAGMENTS) | st.sampled_from(markers) | st.text(max_size=6)
    text = st.lists(part, min_size=1, max_size=20).map("".join).filter(bool)
    return st.builds(lambda start, middle, end: start + middle * (4100 // len(middle) + 1) + end, text, text, text)


def check_own_ids(model, text, special):
    own = model.tokenizer.encode(text, add_special_tokens=special)
    assert model.encode(text, add_special_tokens=special) == own
