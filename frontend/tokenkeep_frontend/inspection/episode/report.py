"""What is shown of an episode, in a form that the terminal and the page share."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...core.sample import Sample
from ...episodes.limits import limit_of
from ...episodes.records import Episode, Error
from ...episodes.samples import samples_of
from ..words import moment, plural
from .comparing import Past
from .differences import Difference, cause_of_branch, changed_reply, stored_texts
from .passages import Passage, prompt_passage, reply_passage, same_prompt
from .reading import StoredEpisode
from .turns import Turn, turns_of

_DEEPEST_INDENT = 6


@dataclass
class TurnReport:
    turn: Turn
    prompt: Passage
    reply: Passage
    cause: Difference | None
    """The cause of the branch that it starts."""
    rewrite: Difference | None
    """How the harness changed its parent's reply."""

    @property
    def facts(self) -> str:
        tokens = self.turn.tokens
        first = self.turn.start + len(tokens.given)
        facts = [
            f"{plural(len(tokens.given), 'token')} given",
            f"{len(tokens.sampled):,} trained from position {first:,}",
            f"finish_reason {tokens.finish_reason}",
            *(f"weights {each.version}" for each in tokens.weight_versions),
        ]
        return ", ".join(facts)

    @property
    def warnings(self) -> list[str]:
        """A rewritten call is shown as its difference instead."""
        warnings = self.turn.tokens.warnings
        return [f"{each['code']}: {each['message']}" for each in warnings if each["code"] != "call_rewritten"]


@dataclass
class SampleReport:
    sample: Sample
    cause: Difference | None
    """The first sample has none."""
    turns: list[TurnReport] = field(default_factory=list)
    """The turns that it trains. Any earlier ones are shown in the samples that train them."""
    indent: str = ""
    """The lines before its number that draw the tree."""

    @property
    def role(self) -> str:
        return " ".join(filter(None, [self.sample.role, self.sample.agent]))

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Its turns, its tokens, and how many of those are trained."""
        return self.sample.shared + len(self.turns), len(self.sample), self.sample.trained_tokens()

    @property
    def branch(self) -> str:
        branch = self.sample.branch
        if branch is None:
            return ""
        return branch.reason if branch.reason == "tools_changed" else f"{branch.reason} at message {branch.message}"

    @property
    def problems(self) -> list[str]:
        """The warnings of its own turns, and how many of those the token limit cut."""
        counts = Counter(warning["code"] for turn in self.sample.own for warning in turn.warnings)
        counts += Counter("cut at the token limit" for turn in self.sample.own if turn.finish_reason == "length")
        return [f"{count} {name}" for name, count in counts.items()]


@dataclass
class ErrorReport:
    text: str
    after: Turn | None
    """The last turn to begin before it. A store does not know which sample a failed call would have continued."""


@dataclass
class EpisodeReport:
    id: str
    facts: str
    samples: list[SampleReport]
    tree: list[SampleReport]
    """The same, with each branch under the sample that it left."""
    turns: list[TurnReport]
    errors: list[ErrorReport]


def report_on_episode(episode: StoredEpisode, whole_turn: int | None = None) -> EpisodeReport:
    """The differences of the turn with the number `whole_turn` are not cut short."""
    samples = samples_of(episode.tree)
    turns = list(_turn_reports(turns_of(episode, samples), episode.pieces, whole_turn))
    # Samples are numbered in the order that their branches began.
    causes = [each.cause for each in turns if each.cause or not each.turn.parent]
    reports = [SampleReport(sample, cause) for sample, cause in zip(samples, causes, strict=True)]
    for each in turns:
        reports[each.turn.sample].turns.append(each)
    errors = [_error_report(error, turns) for error in episode.tree.errors]
    facts = _facts(episode.tree.episode, len(turns), len(samples))
    return EpisodeReport(episode.tree.episode.id, facts, reports, _as_tree(reports), turns, errors)


def _turn_reports(turns: list[Turn], pieces: dict[int, bytes], whole_turn: int | None) -> Iterator[TurnReport]:
    past = Past()
    for turn in turns:
        whole = turn.number == whole_turn
        comparison = past.compare(turn) if turn.branch else None
        cause = cause_of_branch(comparison, whole=whole) if comparison else None
        if comparison and comparison.stored.request is turn.request:
            prompt, rewrite = same_prompt(comparison.stored), None
        else:
            prompt = prompt_passage(turn.given, stored_texts(comparison) if comparison else [])
            rewrite = changed_reply(turn, whole=whole)
        yield TurnReport(turn, prompt, reply_passage(turn.tokens, pieces), cause, rewrite)
        past.add(turn)


def _as_tree(samples: list[SampleReport]) -> list[SampleReport]:
    """Sets each one's `indent`. It does not recurse, since each of a thousand branches may leave the one before."""
    children: dict[int | None, list[SampleReport]] = {}
    for each in samples:
        children.setdefault(each.sample.branch.sample if each.sample.branch else None, []).append(each)
    tree, stack = [], [(each, "") for each in reversed(children.get(None, []))]
    while stack:
        report, lines = stack.pop()
        tree.append(report)
        lines = lines[: 2 * _DEEPEST_INDENT]
        for index, child in enumerate(reversed(children.get(report.sample.number, []))):
            corner, below = ("├ ", "│ ") if index else ("└ ", "  ")
            child.indent = lines + corner
            stack.append((child, lines + below))
    return tree


def _error_report(error: Error, turns: list[TurnReport]) -> ErrorReport:
    when = moment(error.time, "%Y-%m-%d %H:%M:%S UTC")
    earlier = bisect_right(turns, error.time * 1e9, key=lambda each: each.turn.request.origin.began)
    text = f"{error.status} {error.code} at {when}: {error.message}"
    return ErrorReport(text, turns[earlier - 1].turn if earlier else None)


def _facts(episode: Episode, turns: int, samples: int) -> str:
    facts = [episode.status, "no reward" if episode.reward is None else f"reward {episode.reward:g}"]
    facts += [f"{name} {value:g}" for name, value in episode.rewards.items()]
    if episode.settings.group is not None:
        facts.append(f"group {episode.settings.group}")
    if limit := limit_of(episode):
        facts.append(f"at its limit of {limit}")
    facts += plural(samples, "sample"), plural(turns, "turn"), plural(episode.sampled_tokens, "trained token")
    return ", ".join(facts)
