import pytest

from tokenkeep_frontend.model.model import Model
from tokenkeep_frontend.settings import ModelSettings


@pytest.fixture(scope="session")
def model(folder):
    return Model(str(folder), ModelSettings())
