"""Every real template is read back, by a named format and, with the names hidden, by one that is learnt from it."""

import pytest

from support.frontend import load
from support.round_trips import faults
from tokenkeep_frontend.model.detection import choosing

# Calls that no marker opens are not learnt.
NOT_LEARNT = {"Llama-3.1", "Llama-4-pythonic"}


@pytest.fixture(scope="module")
def prepared(shared, roundtrip, tmp_path_factory):
    paths = sorted(shared.glob("models/*/*.jinja"))
    return {path.stem: roundtrip.prepare(path, tmp_path_factory.mktemp("model")) for path in paths}


def load_all(prepared):
    return {name: load(folder, max_model_len=10**6, fast_encoder=False) for name, (folder, _, _) in prepared.items()}


@pytest.fixture(scope="module")
def named(prepared):
    return load_all(prepared)


def read_all(roundtrip, prepared, models):
    """The parsers' names, and the faults of each template that has any."""
    names, found = set(), {}
    for name, (_, tokenizer, turns) in prepared.items():
        model = models[name]
        names |= {model.options.reasoning_parser, model.options.tool_call_parser} - {None}
        if own := {fault for turn in turns.values() for fault in faults(roundtrip, model, tokenizer, turn)}:
            found[name] = own
    return names, found


def test_each_is_read_and_only_those_that_have_no_name_are_learnt(shared, roundtrip, prepared, named):
    assert read_all(roundtrip, prepared, named)[1] == {}
    learnt = {
        name
        for name, model in named.items()
        if "{" in f"{model.options.reasoning_parser}{model.options.tool_call_parser}"
    }
    assert learnt == {path.stem for path in shared.glob("models/unread/*.jinja")}


def test_most_are_learnt_and_the_rest_say_that_they_are_unknown(roundtrip, prepared, monkeypatch):
    monkeypatch.setattr(choosing, "REASONING_FORMATS", {})
    monkeypatch.setattr(choosing, "TOOL_FORMATS", {})
    names, found = read_all(roundtrip, prepared, load_all(prepared))
    assert all(name.startswith("{") for name in names)
    assert found == dict.fromkeys(NOT_LEARNT, {"refused"})
    assert len(NOT_LEARNT) <= sum("calls" in turns for _, _, turns in prepared.values()) / 4


def test_the_order_of_the_tables_settles_no_tie(prepared, named, monkeypatch):
    for table in "REASONING_FORMATS", "TOOL_FORMATS":
        monkeypatch.setattr(choosing, table, dict(reversed(getattr(choosing, table).items())))
    assert [model.options for model in load_all(prepared).values()] == [model.options for model in named.values()]
