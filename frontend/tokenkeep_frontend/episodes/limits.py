"""The limits that a trainer gives an episode."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..errors import ApiError
from ..generation.ask import Ask
from .records import Demand, Episode, Limit, Settings


class LimitReached(ApiError):
    def __init__(self, episode: Episode, limit: Limit) -> None:
        self.limit = limit
        most = getattr(episode.settings.limits, limit)
        super().__init__(410, "episode_limit", f"this episode has reached its limit: limits.{limit} is {most}")


def limit_of(episode: Episode) -> Limit | None:
    """The limit that the episode reached. Using up its tokens counts, even if no later call was refused."""
    most = episode.settings.limits.tokens
    return episode.limit or ("tokens" if most and episode.sampled_tokens >= most else None)


def must_wait(episode: Episode, demand: Demand, ahead: Sequence[Demand]) -> bool:
    """A call runs beside those that came before it only if all that they ask for fits."""
    limits, demands = episode.settings.limits, [demand, *ahead]
    if not ahead or _reached(episode, demand.choices):
        return False
    if limits.turns and episode.turns + sum(each.choices for each in demands) > limits.turns:
        return True
    if not limits.tokens:
        return False
    return episode.sampled_tokens + sum(_most_tokens(episode.settings, each) for each in demands) > limits.tokens


def within_limits(ask: Ask, episode: Episode) -> Ask:
    """Raises `LimitReached` if no turns or tokens are left. Planning checks the context, once it has the prompt."""
    if limit := _reached(episode, ask.n):
        raise LimitReached(episode, limit)
    limits, sampling = episode.settings.limits, ask.sampling
    if limits.tokens:
        sampling = sampling.at_most((limits.tokens - episode.sampled_tokens) // ask.n)
    return replace(ask, sampling=sampling, context_limit=limits.context)


def passed_by(episode: Episode, turns: int, tokens: int) -> Limit | None:
    """The limit that the episode would pass with this many more turns and tokens."""
    limits = episode.settings.limits
    if limits.turns and episode.turns + turns > limits.turns:
        return "turns"
    if limits.tokens and episode.sampled_tokens + tokens > limits.tokens:
        return "tokens"
    return None


def _reached(episode: Episode, choices: int) -> Limit | None:
    return passed_by(episode, turns=choices, tokens=choices)


def _most_tokens(settings: Settings, demand: Demand) -> int:
    ceilings = demand.max_tokens, settings.sampling.get("max_tokens"), settings.limits.context, settings.limits.tokens
    return demand.choices * int(min(each for each in ceilings if each is not None))
