"""The runner of examples fails when a page is wrong."""

import pytest

from support.docs import fits_json, fits_text

PAGE = """
```sh
tokenkeep serve --episodes episodes.db
```
```json request
{"messages": [{"role": "user", "content": "Hi"}]}
```
```text model
Hello
```
```json output
{"choices": [{"message": {"content": "Hello"}}]}
```
```http status=404
GET /episodes/none
```
```text file=city.txt
Rome
```
```sh
export CITY=$(cat city.txt)
```
```python
import os
print(os.environ["CITY"], 3)
```
```text output
Rome ...
```
"""


def follow_text(reader, text):
    (page := reader.folder / "page.md").write_text(text)
    reader.follow(page)


def test_a_true_page_passes(reader):
    follow_text(reader, PAGE)
    assert reader.printed == "Rome 3\n"


@pytest.mark.parametrize(
    ("true", "false", "line"),
    [
        ('"Hello"', '"Bye"', 11),
        ("=404", "=200", 14),
        ("export", "false; export", 20),
        ("```python", "```", 23),
        ("Rome ...", "Oslo ...", 27),
    ],
)
def test_a_false_page_fails_at_its_line(reader, true, false, line):
    with pytest.raises(AssertionError, match=f"page.md:{line}$"):
        follow_text(reader, PAGE.replace(true, false))


def test_what_an_output_may_leave_out():
    assert fits_text("a ...\n d", "a b c  d\n")
    assert not fits_text("a b", "a b c")
    assert fits_json({"a": [1, "..."], "id": "ep~..."}, {"a": [1, 2, 3], "b": 0, "id": "ep~7"})
    for shown, real in ([1], [1, 2]), ({"a": "..."}, {}), (True, 1), ([1, 2, "..."], [1]), (" a", "a"):
        assert not fits_json(shown, real)
