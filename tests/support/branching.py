"""An episode that branches in many ways, after an opening of 12,000 tokens, as a real agent's is."""

from contextlib import contextmanager

from .engine import Engine
from .episodes import Rollout, answering, calling, rewritten
from .histories import TOOLS, say
from .processes import serving

RULES = "".join(f"Rule {number}: keep shelf {number} tidy.\n" for number in range(440))
LISTING = "".join(f"jar_{number}.txt\n" for number in range(300))


@contextmanager
def long_rollout(model, tokens, store):
    with Engine(model) as engine:
        engine.context = 32_768
        with serving("--backend", engine.url, "--episodes", store) as server:
            yield Rollout(server.http, engine, tokens, "shop")


def opening(clock="09:00", rules=RULES):
    return [say("system", f"{rules}The time is {clock}.\n"), say("user", "Tidy the shop.")]


def play_fourteen_samples(rollout):
    """Ten of them have the whole opening again, since a clock in the system prompt has moved."""
    listed = rollout.turn(opening(), calling("cd /shop && ls"))
    listed[-1]["content"] = LISTING
    listed = rewritten(listed, 2, arguments='{"cmd": "ls"}')
    rollout.turn(listed, answering("The shop is tidy."))
    rollout.turn(listed, answering("The shop is a mess."))
    rollout.turn([*listed[:-1], listed[-1] | {"content": "[cleared]"}], answering("I cannot tell."))
    rollout.turn(opening(), answering("I can only run."), tools=TOOLS[:1])
    for minute in range(1, 11):
        rollout.turn(opening(f"09:{minute:02}"), answering(f"It is {minute} past nine."))
    rollout.finish(reward=0.5).raise_for_status()
