"""What a client asks for, independent of its dialect. Each dialect decides what to show of the result."""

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
    """The client's own values. The plan adds the model's defaults, and the grammar that `tool_choice` needs."""
    tool_choice: ToolChoice = ToolChoice()
    reading: Options = Options()
    """Stops, and what to leave in the text. The plan adds the model's parsers and the tools."""
    fetch: Fetch = Fetch()
    routing: list[Routing] = []
    """A `Routing` for each prompt, or an empty list."""
    reasoning_budget: int | None = None
    """Exceeding the budget only brings a warning: to cut reasoning short, we would have to insert unsampled tokens."""
    lowers_max_tokens: bool = False
    """Whether a `max_tokens` that does not fit the context is lowered. Otherwise it is an error."""
    context_limit: int | None = None
    """An episode's limit on the tokens of a prompt and its output together. `max_tokens` is lowered to fit it."""
    constrains_free_calls: bool = True
    """Whether `strict` tools, `allowed_tools` and a limit of one call bring a grammar. A forced call always does."""
    stream: bool = False
    allow_partial: bool = False
    resume_ids: list[int] = []
    """The start of the output, which the client has from an earlier reply. Generation goes on after it."""
    names: dict[str, str] = {}
    """For errors: what the client calls a field, where that is not our name for it."""

    @property
    def conversation(self) -> Conversation:
        """The source, for callers that know it to be a conversation."""
        assert isinstance(self.source, Conversation)
        return self.source
