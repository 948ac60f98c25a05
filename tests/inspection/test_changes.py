from hypothesis import given
from hypothesis import strategies as st

from tokenkeep_frontend.inspection.episode.changes import changes

texts = st.text("abcdef", max_size=30)


@given(texts, texts, st.integers(1, 3))
def test_the_changes_turn_the_old_into_the_new(old, new, anchor_length):
    made, position = "", 0
    for change in changes(old, new, anchor_length):
        assert change.old or change.new
        made += old[position : change.old.start] + new[change.new.start : change.new.stop]
        position = change.old.stop
    assert made + old[position:] == new


def test_what_lies_between_two_changes_is_no_change():
    assert list(changes("1 tea 2", "3 tea 45", 2)) == [(range(1), range(1)), (range(6, 7), range(6, 8))]
