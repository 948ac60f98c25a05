"""What an engine was started with that changes prompts or sampling on its own chat route. We follow it."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ..files import read_text


class EngineDefaults(Struct, frozen=True, kw_only=True):
    revision: str | None = None
    chat_template: str | None = None
    """A path on the engine's host, or the name of one of SGLang's built-in templates."""
    template_variables: dict[str, Any] = {}
    uses_generation_config: bool = True

    def read_template(self) -> str | None:
        """The engine's template, if it is a Jinja file that is here too."""
        path = Path(self.chat_template or "")
        if path.suffix != ".jinja" or not path.is_file():
            return None
        return read_text(path).strip("\n").replace("\\n", "\n")  # as SGLang reads it
