"""The manual's examples."""

import re
from contextlib import chdir
from pathlib import Path

ROOT = Path(__file__).parents[2]


def example(page, after=""):
    return re.search(after + r".*?```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def run_example(server, page, after, names):
    """Against this server, in the folder of its store, which must be `episodes.db`."""
    with chdir(server.key_file.parent):
        exec(example(page, after).replace("http://127.0.0.1:8000", server.url), names)
