"""The lines through an episode's tree, each from a root to a leaf, and what the harness used each for."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from msgspec.structs import replace

from ..core.conversation import NO_TOOLS
from ..core.sample import Branch, Role
from .digests import WholeReply, digest_of_tools
from .records import Position
from .tree import Outline

_NO_TOOLS = digest_of_tools(NO_TOOLS)


class Line(NamedTuple):
    """A sample without its tokens."""

    number: int
    leaf: int
    """The key of its last turn."""
    role: Role
    agent: str | None
    branch: Branch | None


def lines_of(outline: Outline) -> list[Line]:
    """In the order that their branches began."""
    siblings = _with_siblings(outline)
    branches, discarded = siblings.branches(), _discarded(siblings, _used(outline))
    has_tools = any(position.tools != _NO_TOOLS for _, position, _ in outline.positions)
    lines: list[Line] = []
    through: dict[int | None, Line] = {}  # for each turn, the first line that has it, as if it ended there
    for key, position, _ in outline.positions:
        before = through.get(position.parent)
        agent = position.agent or (before.agent if before else None)
        role: Role = "main"
        if agent:
            role = "subagent"
        elif key in discarded:
            role = "discarded"
        elif has_tools and not before and position.tools == _NO_TOOLS:
            role = "side"
        branch = branches.get(key)
        if before and not branch:
            line = lines[before.number] = Line(before.number, key, role, agent, before.branch)
        else:
            if before and branch:
                branch = replace(branch, sample=before.number)
            line = Line(len(lines), key, role, agent, branch)
            lines.append(line)
        through[key] = line
    return lines


def _with_siblings(outline: Outline) -> Outline:
    """Only the turns that share their parent with another. No other can start a branch or have been asked for again."""
    children = Counter([position.parent for _, position, _ in outline.positions])
    positions = [turn for turn in outline.positions if children[turn[1].parent] > 1]
    return Outline(outline.episode, positions)


def _discarded(outline: Outline, used: set[int]) -> set[int]:
    """The turns that the harness did not go on from, where it asked for them again.

    After an empty reply, some harnesses add a nudge when they ask again, so the request need not be the same.
    """
    settled = {(_place(position), position.asked) for key, position, _ in outline.positions if key in used}
    last_asked = {_place(position): position.asked for _, position, _ in outline.positions}
    discarded = set()
    for key, position, answered in outline.positions:
        if key in used:
            continue
        is_empty = answered == WholeReply(position.asked, "", ()).digest()
        was_nudged = is_empty and last_asked[_place(position)] != position.asked
        if was_nudged or (_place(position), position.asked) in settled:
            discarded.add(key)
    return discarded


def _used(outline: Outline) -> set[int]:
    """The turns that were continued, and those whose replies a branch repeats.

    If several turns have that same reply and one of them was continued, the branch is taken to repeat that one.
    """
    parents = {position.parent for _, position, _ in outline.positions}
    repeated: set[bytes] = set()
    for history in {id(position): position.history for _, position, _ in outline.positions}.values():
        repeated.update(history)  # once for all the choices of a request
    repeated -= {answered for key, _, answered in outline.positions if key in parents}
    return {key for key, _, answered in outline.positions if key in parents or answered in repeated}


def _place(position: Position) -> Hashable:
    """What a request shares with its retry: the parent, or else the first message; the tools; and the agent."""
    return position.parent or tuple(position.history[:1]), position.tools, position.agent
