"""The manual's examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def example(page, after=""):
    return re.search(after + r".*?```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
