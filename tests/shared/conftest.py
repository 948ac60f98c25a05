"""Tests over real vocabularies, templates and captures. Those are other people's data, kept beside the checkout."""

import importlib.util
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("REQUIRE_SHARED") else pytest.skip)("there is no ../shared")
    return SHARED


@pytest.fixture(scope="session")
def families(shared):
    spec = importlib.util.spec_from_file_location("families", shared / "conformance/families.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
