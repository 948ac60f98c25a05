"""Counting work, where a timed test would be flaky."""

import sys


def lines_run(work):
    """How many lines of Python it takes to call this."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines


def lines_a_token(stream):
    """To read the stream, for each of its steps."""
    return lines_run(stream.deltas) / len(stream.steps)
