"""Tests over real vocabularies, templates and captures. Those are other people's data, kept beside the checkout."""

import importlib
import os
import sys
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
    return conformance(shared, "families")


@pytest.fixture(scope="session")
def roundtrip(shared):
    return conformance(shared, "roundtrip")


def conformance(shared, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(shared / "conformance")
        patch.setattr(sys, "dont_write_bytecode", True)
        return importlib.import_module(name)
