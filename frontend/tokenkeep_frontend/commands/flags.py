"""The flags that several commands share, and the settings that they fill."""

from typing import Annotated, Any, TypeVar

import msgspec
from typer import Option

from tokenkeep.options import MarkerMode, ParserPath

from ..errors import CommandError, or_fail
from ..settings import DEFAULT_MODEL, EngineSettings, ModelSettings

Settings = TypeVar("Settings", bound=msgspec.Struct)


def flag(name: str, panel: str, help: str, **more: Any) -> Any:
    """Every flag can also come from the environment."""
    variable = "TOKENKEEP_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return Option(name, help=help, envvar=variable, show_envvar=False, rich_help_panel=panel, **more)


def fill(kind: type[Settings], arguments: dict[str, Any]) -> Settings:
    """Settings from the command's arguments of the same names."""
    return kind(**{name: arguments[name] for name in kind.__struct_fields__ if name in arguments})


def model_settings(arguments: dict[str, Any]) -> ModelSettings:
    settings = fill(ModelSettings, arguments)
    if not settings.repairs:
        check_repairs_apply(settings.parser_path)
    return settings


def check_repairs_apply(parser_path: ParserPath | None) -> None:
    if parser_path == "sglang":
        raise CommandError("--repairs and --no-repairs do not apply to the sglang path, whose parsers have their own")


def engine_settings(arguments: dict[str, Any]) -> EngineSettings:
    backend, *others = arguments["backend"] or [None]
    if others:
        raise CommandError("--backend is given more than once: put SGLang's router in front of several engines")
    settings = fill(EngineSettings, arguments | {"backend": backend})
    if not settings.backend and settings != EngineSettings():
        raise CommandError("the engine's flags need --backend")
    return settings


def json_object(name: str, text: str | None) -> dict[str, Any]:
    with or_fail(f"{name} takes a JSON object", (msgspec.DecodeError, UnicodeError)):
        return msgspec.json.decode(text or "{}", type=dict[str, Any])


Backend = Annotated[
    list[str] | None,  # A list, so that a second --backend is seen and refused.
    flag("--backend", "Engine", "URL of SGLang or its router. Without it the model runs here.", metavar="URL"),
]
BackendApiKey = Annotated[str | None, flag("--backend-api-key", "Engine", "The key that the engine wants.")]
BackendAdminKey = Annotated[
    str | None, flag("--backend-admin-key", "Engine", "The engine's --admin-api-key, which aborts then need.")
]
ConnectTimeout = Annotated[float, flag("--connect-timeout", "Engine", "Seconds to wait for a connection.", min=0.001)]
IdleTimeout = Annotated[
    float,
    flag("--idle-timeout", "Engine", "Seconds of silence allowed. An unstreamed generation is all silence.", min=0.001),
]
StreamInterval = Annotated[int | None, flag("--stream-interval", "Engine", "Ask SGLang for N tokens an event.", min=1)]

Model = Annotated[
    str | None, flag("--model", "Model", f"Name or folder. Default: the engine's, or without one {DEFAULT_MODEL}.")
]
TrustRemoteCode = Annotated[
    bool, flag("--trust-remote-code", "Model", "Run a tokenizer that is Python code, like Kimi's.")
]
ChatTemplate = Annotated[
    str | None, flag("--chat-template", "Model", "A Jinja file that replaces the model's template.")
]
MaxModelLen = Annotated[
    int | None, flag("--max-model-len", "Model", "Context length. Default: the engine's, else config.json's.", min=1)
]
EscapeSpecialTokens = Annotated[
    bool | None,
    flag(
        "--escape-special-tokens/--no-escape-special-tokens",
        "Model",
        "Tokenize every marker in messages as plain text, or none. Default: those that could forge a turn.",
    ),
]

ReasoningParser = Annotated[
    str | None, flag("--reasoning-parser", "Parsing", "SGLang's name, or none. Default: detected.")
]
ToolCallParser = Annotated[
    str | None, flag("--tool-call-parser", "Parsing", "SGLang's name, or none. Default: detected.")
]
PARSER_PATH = flag("--parser-path", "Parsing", "Stream calls, hold them until valid, or use SGLang's parsers.")
MARKERS = flag("--markers", "Parsing", "With text, markers count even where ordinary tokens spell them.")
REPAIRS = flag(
    "--repairs/--no-repairs", "Parsing", "Deliver a call that leaves its format, if it has only one reading."
)
Path = Annotated[ParserPath, PARSER_PATH]
Markers = Annotated[MarkerMode, MARKERS]
Repairs = Annotated[bool, REPAIRS]
