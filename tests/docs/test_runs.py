"""The reference for `tokenkeep episodes`."""

from benchmarks.runs.filling import fill


def test_a_run_of_a_thousand_episodes(reader):
    fill("episodes.db", 1000)
    reader.follow("reference/runs.md")
    assert "<svg" in (reader.folder / "run.html").read_text()
    assert (reader.folder / "rows.jsonl").read_bytes().count(b"\n") == 842
    for name in "episodes.db", "rows.jsonl":  # they are large
        (reader.folder / name).unlink()
