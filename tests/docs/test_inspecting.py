"""The reference on `tokenkeep inspect`."""


def test_inspect(reader):
    reader.stand_ins["HuggingFaceTB/SmolLM2-135M-Instruct"] = str(reader.engine.model)
    reader.follow("reference/inspect.md", "An example")
    reader.stand_ins["ep~3f9c"] = reader.printed[:7]
    reader.follow("reference/inspect.md", "What it shows", "The page", "A reply", "A row")
    assert "Name a city." in reader.printed and "No findings." in reader.printed
    assert "The time is 09:" in (reader.folder / "episode.html").read_text()
