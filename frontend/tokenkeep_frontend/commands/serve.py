"""`tokenkeep serve`."""

from typing import Annotated

from ..errors import CommandError
from ..settings import EngineSettings, ModelSettings, ServerSettings, Settings
from . import flags
from .flags import fill, flag

_ENGINE, _SERVER = EngineSettings(), ServerSettings()


def serve(
    backend: flags.Backend = None,
    backend_api_key: flags.BackendApiKey = None,
    connect_timeout: flags.ConnectTimeout = _ENGINE.connect_timeout,
    idle_timeout: flags.IdleTimeout = _ENGINE.idle_timeout,
    stream_interval: flags.StreamInterval = None,
    gather_ms: Annotated[
        float,
        flag("--gather-ms", "Engine", "While a worker is short of CPU, let tokens gather this long. 0: never.", min=0),
    ] = _ENGINE.gather_ms,
    model: flags.Model = None,
    served_model_name: Annotated[str | None, flag("--served-model-name", "Model", "The name in replies.")] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    chat_template: flags.ChatTemplate = None,
    max_model_len: flags.MaxModelLen = None,
    escape_special_tokens: flags.EscapeSpecialTokens = False,
    reasoning_parser: flags.ReasoningParser = None,
    tool_call_parser: flags.ToolCallParser = None,
    parser_path: flags.Path = "unified",
    markers: flags.Markers = "token",
    host: Annotated[str, flag("--host", "Server", "The address to listen on.")] = _SERVER.host,
    port: Annotated[int, flag("--port", "Server", "The port to listen on.", min=0, max=65535)] = _SERVER.port,
    workers: Annotated[int, flag("--workers", "Server", "Processes, each using up to one core.", min=1)] = 1,
    api_key: Annotated[str | None, flag("--api-key", "Server", "Required of clients, except for /health.")] = None,
    max_body_bytes: Annotated[
        int, flag("--max-body-bytes", "Server", "The largest request.", min=1)
    ] = _SERVER.max_body_bytes,
    max_requests: Annotated[
        int, flag("--max-requests", "Server", "Requests in flight, for each worker.", min=1)
    ] = _SERVER.max_requests,
    client_timeout: Annotated[
        float, flag("--client-timeout", "Server", "Seconds that a client may stop reading or sending.", min=0.001)
    ] = _SERVER.client_timeout,
    drain_timeout: Annotated[
        float, flag("--drain-timeout", "Server", "Seconds for requests to finish after SIGTERM.", min=0)
    ] = _SERVER.drain_timeout,
    record: Annotated[str | None, flag("--record", "Server", "Write each request to a file in this folder.")] = None,
    replay: Annotated[str | None, flag("--replay", "Server", "Answer from this folder's recordings alone.")] = None,
) -> None:
    """Serve OpenAI's API, with every token kept. Each flag is also a variable: --api-key is TOKENKEEP_API_KEY."""
    given = locals()
    settings = Settings(fill(ModelSettings, given), flags.engine_settings(given), fill(ServerSettings, given))
    if replay and (record or settings.model != ModelSettings() or settings.engine != _ENGINE):
        raise CommandError(
            "--replay answers as the recordings did, so it takes no --record, engine, model or parser flag"
        )
    if api_key is not None and not api_key.strip():
        raise CommandError("--api-key is empty")
    from ..server.run import serve as run

    run(settings)
