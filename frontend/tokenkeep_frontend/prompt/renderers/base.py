"""What every renderer is, and what those in Python share."""

from typing import Any, Protocol

from ...core.conversation import Tool
from ..samples import TemplateMessage


class Renderer(Protocol):
    name: str
    source: str
    """The Jinja source that clients can fetch. It is empty if nothing can be rendered."""
    code: str
    """The source code to search for the names of the variables and roles that the renderer knows."""
    renders_messages_apart: bool
    """False if one message can change the IDs of the others without changing their text."""

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        """Text that `Encoder.encode` turns into the prompt's IDs. It may raise anything.

        `arguments` are the variables, `add_generation_prompt` and `continue_final_message`.
        """


class Missing:
    """For a model whose prompts cannot be made."""

    name = "none"
    source = code = ""
    renders_messages_apart = False

    def __init__(self, problem: str) -> None:
        self.problem = problem
        """A message that says what is needed to make prompts."""

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        raise ValueError(self.problem)


def source_for(name: str) -> str:
    """A stand-in template for a renderer without Jinja. It tells a client that applies it to use /tokenize."""
    return f'{{{{ raise_exception("Prompts are made by {name}, not by a template: send messages to /tokenize.") }}}}'
