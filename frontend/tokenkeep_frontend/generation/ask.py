"""What a client asks for, in no dialect. What to show of the result is the dialect's own affair."""

from typing import Any

from msgspec import Struct

from tokenkeep import Options

from ..core.conversation import Conversation, ToolChoice
from ..engines.base import Fetch, Routing, Sampling

LoraPath = str | list[str | None] | None
"""An adapter's name, or one for each prompt."""


class RawPrompts(Struct, frozen=True):
    """Texts or lists of IDs, to continue with no template and no parser."""

    prompts: list[str | list[Any]]
    add_special_tokens: bool = True


class Ask(Struct, frozen=True, kw_only=True):
    source: Conversation | RawPrompts
    n: int = 1
    """Choices for each prompt."""
    model: str | None = None
    lora_path: LoraPath = None
    sampling: Sampling = Sampling()
    """As the client gave it. The plan adds the model's defaults, and the grammar that `tool_choice` needs."""
    tool_choice: ToolChoice = ToolChoice()
    reading: Options = Options()
    """Stops, and what to leave in the text. The plan adds the model's parsers and the tools."""
    fetch: Fetch = Fetch()
    routing: list[Routing] = []
    """One for each prompt, or none."""
    reasoning_budget: int | None = None
    """Reasoning cannot be cut at a count without putting tokens in the model's mouth, so more is only warned of."""
    lowers_max_tokens: bool = False
    """To what fits the context, where more would be an error."""
    context_limit: int | None = None
    """An episode's, for a prompt and its output together. `max_tokens` is lowered to fit it."""
    constrains_free_calls: bool = True
    """Whether `strict` tools, `allowed_tools` and a limit of one call bring a grammar. A forced call always does."""
    stream: bool = False
    allow_partial: bool = False
    resume_ids: list[int] = []
    """The start of the output, which the client has."""
    names: dict[str, str] = {}
    """For errors: what the client calls a field, where that is not our name for it."""

    @property
    def conversation(self) -> Conversation:
        """For an ask that is known to have one."""
        assert isinstance(self.source, Conversation)
        return self.source
