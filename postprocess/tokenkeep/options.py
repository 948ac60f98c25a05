"""How one request's output is to be read."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

ParserPath = Literal["unified", "jail", "sglang"]
MarkerMode = Literal["token", "text"]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The defaults parse nothing: all output is content. Fields shared with a request mean the same here."""

    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    parser_path: ParserPath = "unified"
    markers: MarkerMode = "token"
    repairs: bool = True
    """Deliver a malformed call if it has only one possible meaning. This does not apply to the `sglang` path."""
    tools: Sequence[dict[str, Any]] = ()
    """The offered tools, in the shape of OpenAI's chat API. Calls are parsed only if tools are offered."""
    stop: Sequence[str] = ()
    stop_scope: Literal["content", "all"] = "content"
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    separate_reasoning: bool = True
    continue_final_message: bool = False
    """The prompt ends in the assistant's own words."""

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            raise TypeError("stop is a list of strings, not one string")
        for name, allowed in (
            ("parser_path", ("unified", "jail", "sglang")),
            ("markers", ("token", "text")),
            ("stop_scope", ("content", "all")),
        ):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}, not one of {', '.join(allowed)}")
