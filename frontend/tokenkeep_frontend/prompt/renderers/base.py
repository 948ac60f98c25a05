"""What every renderer is, and what those in Python share."""

from typing import Any, Protocol

from ...core.conversation import Tool
from ..samples import TemplateMessage


class Renderer(Protocol):
    name: str
    source: str
    """Jinja. Empty if nothing can be rendered."""
    code: str
    """Where to look for the names of the variables and roles that it knows."""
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
        """Says what is needed."""

    def render(self, messages: list[TemplateMessage], tools: list[Tool] | None, arguments: dict[str, Any]) -> str:
        raise ValueError(self.problem)


def source_for(name: str) -> str:
    """For a renderer that has no Jinja. Clients fetch a template to apply it themselves, so this one tells them."""
    return f'{{{{ raise_exception("Prompts are made by {name}, not by a template: send messages to /tokenize.") }}}}'
