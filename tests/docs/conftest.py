import pytest

from support.docs import Reader


@pytest.fixture
def reader(tmp_path, engine, tokens):
    with Reader(tmp_path, engine, tokens) as reader:
        yield reader
