"""Stops a run in which a reasoning model shows no reasoning, before it costs days."""

from tokenkeep.formats import Format
from tokenkeep.parsing.start import find_start

from ..errors import CommandError
from ..model.detection import detect_reasoning
from ..model.model import Model
from ..turns.plan import Plan
from .dataset import Dataset

SAMPLES = 50


def check_reasoning(datasets: list[Dataset], model: Model, plan: Plan) -> None:
    """`plan` is that of any sample. Rows of earlier runs count, so that running again is no way around."""
    if any(dataset.rows_with_reasoning for dataset in datasets):
        return
    rows = sum(dataset.rows for dataset in datasets)
    if rows >= SAMPLES and (reason := _why_it_should_reason(model, plan)):
        raise CommandError(
            f"none of the first {rows} samples has any reasoning, though {reason}. "
            f"The reasoning parser is {model.options.reasoning_parser or 'none'}. If the reasoning is in `content`, "
            "set --reasoning-parser or --markers text; if there is none, check --chat-template-kwargs. Then collect "
            "into a new folder. If this is as it should be, pass --allow-empty-reasoning."
        )


def _why_it_should_reason(model: Model, plan: Plan) -> str | None:
    options = plan.options
    name = options.reasoning_parser or detect_reasoning(model.template, model.vocabulary, options.tool_call_parser)
    format = Format.named(name, options.tool_call_parser)  # the model's own, even if its parser is switched off
    if format.block:
        start = find_start(model.vocabulary, options, format, plan.prompts[0].ids)
        if start.place == "reasoning":
            return "the prompt opens a reasoning block"
        if start.after_block:
            return None
    if model.settings.reasoning_parser not in (None, "none"):
        return "--reasoning-parser is given"
    return "the chat template is a reasoning model's" if name and model.template.shows_reasoning else None
