"""Lists and objects that are written as Python prints them."""

import ast
import json
import warnings


def python_to_json(text: str) -> str | None:
    """The JSON for a Python list or dict, if this is one and JSON can hold it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes
            value = ast.literal_eval(text.strip())
        spelled = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return None
    # Half of a surrogate pair has to stay an escape.
    return spelled.encode(errors="backslashreplace").decode() if isinstance(value, list | dict) else None
