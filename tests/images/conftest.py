import pytest
from tokenizers import Tokenizer

from support.engine import Script
from support.processes import serving
from support.vision import PAD, VisionEngine, tokens_of, vision_model


@pytest.fixture(scope="package")
def vision_folder(tmp_path_factory):
    return vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="package")
def encode(vision_folder):
    """The IDs of a text. An image's URL in place of a text stands for all of its tokens."""
    tokenizer = Tokenizer.from_file(str(vision_folder / "tokenizer.json"))

    def text_of(piece):
        return f"<|vision_start|>{PAD * tokens_of(piece)}<|vision_end|>" if piece.startswith("data:") else piece

    return lambda *pieces: tokenizer.encode("".join(map(text_of, pieces))).ids


@pytest.fixture(scope="package")
def running_engine(vision_folder):
    with VisionEngine(vision_folder) as engine:
        yield engine


@pytest.fixture
def seeing(running_engine, encode):
    running_engine.play(Script(encode("tea<|im_end|>")))
    running_engine.counted, running_engine.counting, running_engine.tokens_of = [], [], tokens_of
    return running_engine


@pytest.fixture(scope="package")
def image_store(new_store):
    return new_store()


@pytest.fixture(scope="package")
def running_front(running_engine, image_store):
    with serving("--backend", running_engine.url, "--episodes", image_store, "--resume-timeout", 30) as server:
        yield server


@pytest.fixture
def front(running_front, seeing):
    return running_front
