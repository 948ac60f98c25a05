"""An engine's penalties count only the tokens that it sampled in the same job, so they forget at a seam."""

from collections.abc import Sequence

from tokenkeep.events import Notice

from ..engines.base import Sampling

_NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


def penalties_in(sampling: Sampling) -> list[str]:
    return [name for name, neutral in _NEUTRAL.items() if getattr(sampling, name) not in (None, neutral)]


def forgotten(penalties: Sequence[str]) -> Notice:
    message = f"the output was resumed, and {' and '.join(penalties)} did not count the tokens before that"
    return Notice("penalties_forgotten", message)
