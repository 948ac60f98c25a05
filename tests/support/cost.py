"""Counting work, where a timed test would be flaky."""

import sys


def lines_a_token(stream):
    """How many lines of Python it takes to read the stream, for each of its steps."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        stream.deltas()
    finally:
        sys.settrace(None)
    return lines / len(stream.steps)
