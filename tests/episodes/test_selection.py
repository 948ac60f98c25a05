"""Finding episodes in a store."""

from contextlib import closing

import pytest

from tokenkeep_frontend.episodes.opening import open_store
from tokenkeep_frontend.episodes.records import Selection, Settings


@pytest.fixture(scope="module")
def named(new_store):
    with closing(open_store(str(new_store()), writable=True)) as store:
        for name in "A_1", "a", "a_1", "a_z", "ab1", "b", "ep~0f":
            store.put(name, Settings(), None, opens=True)
        yield store


@pytest.mark.parametrize(
    ("prefix", "found"),
    [
        ("a", ["a", "a_1", "a_z", "ab1"]),
        ("a_", ["a_1", "a_z"]),
        ("a_1", ["a_1"]),
        ("ep", ["ep~0f"]),
        ("%", []),
        ("a\udcff", []),
        ("é", []),
    ],
)
def test_the_start_of_an_id_is_plain_text(named, prefix, found):
    assert [each.id for each in named.page(Selection(id_prefix=prefix))] == found
