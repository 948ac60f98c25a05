import bz2
import gzip
import json
import lzma
import os
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.collecting import ANSWER, rows_in, rows_of, source_of, write
from support.engine import Script
from support.frontend import CommandError
from support.processes import run
from tokenkeep_frontend.collection.reading.inputs import Input

ROWS = [{"id": "007", "prompt": 'é, "one"\ntwo'}, {"id": "8", "prompt": "NA"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CSV = 'id,prompt\n007,"é, ""one""\ntwo"\n8,NA\n'


FILES = {
    "q.jsonl.gz": gzip.compress(LINES),
    "q.jsonl.bz2": bz2.compress(LINES),
    "q.jsonl.xz": lzma.compress(LINES),
    "q.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "q.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "q.csv": CSV.encode(),
    "q.CSV": ("\ufeff" + (CSV + "\n,\n").replace("\n", "\r\n")).encode(),
    "q.tsv": CSV.replace("id,", "id\t").replace("7,", "7\t").replace("8,", "8\t").encode(),
    "q.Csv": CSV.replace("id,", "id;").replace("7,", "7;").replace("8,", "  \n8;").encode(),
    "q.txt": LINES,
    "q.TXT": json.dumps(ROWS, indent=2).encode(),
    "q.Txt": json.dumps(ROWS).encode(),
    "q.csv.xz": lzma.compress(CSV.encode()),
    "q.csv.gz": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert (rows_of(tmp_path / name), Input(str(tmp_path / name)).name) == (ROWS, "q")


def test_a_csv_as_people_type_it(tmp_path):
    (tmp_path / "q.csv").write_text("ID, Prompt\na, tea\n")
    source = source_of(tmp_path / "q.csv")
    assert (source.sample_id(0), source.row(0)["Prompt"]) == ("a", "tea")


@pytest.mark.parametrize("first", ["prompt", '{"a": 1}', "[1, 2] is sorted?", '{"text": "thé"} in English?', '"Two'])
def test_a_txt_file_is_one_prompt_a_line(tmp_path, first):
    (tmp_path / "q.txt").write_text(f'\ufeff{first}\r\n\r\n  a,\tb\u2028c"\n')
    assert rows_of(tmp_path / "q.txt") == [{"prompt": first}, {"prompt": '  a,\tb\u2028c"'}]
    assert source_of(tmp_path / "q.txt").sample_id(1) == "3"


def test_an_array_may_have_pythons_nan(tmp_path):
    (tmp_path / "q.json").write_text(json.dumps([{"prompt": 'is "NaN" NaN?', "a": float("nan"), "b": -float("inf")}]))
    assert rows_of(tmp_path / "q.json") == [{"prompt": 'is "NaN" NaN?', "a": None, "b": None}]


def test_parquet_does_not_give_one_tool_the_parameters_of_another(tmp_path):
    rows = [{"tools": [{"properties": {name: {"type": "string"}}}]} for name in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "q.parquet")
    assert rows_of(tmp_path / "q.parquet") == rows


DAMAGED = {
    "cut.jsonl.gz": (gzip.compress(LINES)[:-12], "cannot read"),
    "cut.jsonl.xz": (lzma.compress(LINES)[:-12], "cannot read"),
    "not.parquet": (LINES, "Parquet"),
    "latin.csv": (CSV.encode("cp1252"), "not UTF-8"),
    "wide.txt": ("tea\n".encode("utf-16-le"), "not UTF-8"),
    "table.txt": (b"id\tPrompt\n1\ttea\n", r"line 1 is the header of a table: .* \.tsv"),
    "ragged.csv": (b"id,prompt\n1,tea,milk\n", "line 2: the header has 2 cells, but this row has 3"),
    "q.xls": (b"<html><table>", "is a workbook"),
    "q.ods": (b"PK\x03\x04\x14\0", "is a workbook"),
    "xlsx.csv": (b"PK\x03\x04\x14\0", "is a workbook"),
    "xls.jsonl.gz": (gzip.compress(b"\xd0\xcf\x11\xe0\xa1\xb1"), "is a workbook"),
    "twice.csv": (b"prompt,prompt\na,b\n", "two columns are named 'prompt'"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(DAMAGED[name][0])
    with pytest.raises(CommandError, match=DAMAGED[name][1]):
        rows_of(tmp_path / name)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "q.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(CommandError, match="needs the `datasets` extra"):
        rows_of(tmp_path / "q.parquet")


def test_a_folder_is_one_dataset_whose_samples_know_their_shards(tmp_path):
    for name in "data/train-1.jsonl", "data/train-0.jsonl", ".cache/old.jsonl", "dataset_infos.json", "LICENSE.txt":
        write(tmp_path / name, [{"prompt": name}])
    source = source_of(tmp_path)
    assert list(map(source.sample_id, range(len(source)))) == ["data/train-0.jsonl:1", "data/train-1.jsonl:1"]
    assert source.where(1) == f"{tmp_path}/data/train-1.jsonl, line 1"


def test_a_folder_that_datasets_saved(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    assert rows_of(tmp_path / "saved") == ROWS


@pytest.mark.parametrize(
    ("names", "words"), [(["train.jsonl", "test/a.jsonl"], "the splits test, train"), (["a.jsonl", "a.csv"], "mixes")]
)
def test_a_folder_of_unlike_files_is_refused(tmp_path, names, words):
    for name in names:
        write(tmp_path / name, ROWS)
    with pytest.raises(CommandError, match=words):
        rows_of(tmp_path)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """`datasets` loads a folder as it loads a repository on the hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "repository").mkdir()
    for split, rows in ("train", ROWS[:1]), ("test", ROWS):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
    return folder


@pytest.mark.parametrize("most", [None, 5], ids=["downloaded", "streamed"])
@pytest.mark.parametrize(("suffix", "count"), [("", 1), (":test", 2), (":default:test", 2)])
def test_a_hub_name_with_its_split(repository, most, suffix, count):
    assert rows_of(f"hf:{repository}{suffix}", most) == ROWS[:count]


@pytest.mark.parametrize("flags", [[], ["--limit", 5]], ids=["downloaded", "streamed"])
def test_the_command_reads_the_hub_without_loading_pytorch(repository, engine, tokens, tmp_path, flags):
    engine.play(Script(tokens(ANSWER)))
    settings = {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    flags = ["--backend", engine.url, "--out", tmp_path / "data", *flags]
    done = run("collect", f"hf:{repository}", *flags, env=os.environ | settings)
    assert done.returncode == 0, done.stderr[-500:]
    assert [row["content"] for row in rows_in(tmp_path / "data/repository-train")] == ["tea"]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "datasets.load" in imported and "torch.nn" not in imported


def test_an_unknown_split_lists_the_known(repository):
    with pytest.raises(CommandError, match=r"train.*test"):
        rows_of(f"hf:{repository}:dev")


def test_repeated_ids_are_found_among_own_and_default_ones(tmp_path):
    source = source_of(write(tmp_path / "q.jsonl", [{"id": 3}, {"id": "b"}, {}]))
    assert source.repeated_ids().startswith(f"2 samples share their ID with another, such as '3' at {tmp_path}")
