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
    backend_admin_key: flags.BackendAdminKey = None,
    connect_timeout: flags.ConnectTimeout = _ENGINE.connect_timeout,
    idle_timeout: flags.IdleTimeout = _ENGINE.idle_timeout,
    resume_timeout: Annotated[
        float,
        flag("--resume-timeout", "Engine", "Seconds to try resuming after each abort or failure. 0: never.", min=0),
    ] = _ENGINE.resume_timeout,
    stream_interval: flags.StreamInterval = None,
    gather_ms: Annotated[
        float,
        flag("--gather-ms", "Engine", "Under load, send a stream's tokens about this often. 0: at once.", min=0),
    ] = _ENGINE.gather_ms,
    model: flags.Model = None,
    served_model_name: Annotated[str | None, flag("--served-model-name", "Model", "The name in replies.")] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    chat_template: flags.ChatTemplate = None,
    max_model_len: flags.MaxModelLen = None,
    escape_special_tokens: flags.EscapeSpecialTokens = None,
    cache_mb: Annotated[
        int, flag("--cache-mb", "Model", "For each worker, to keep the work of earlier turns. 0: none.", min=0)
    ] = ModelSettings().cache_mb,
    allow_image_urls: Annotated[
        bool, flag("--allow-image-urls", "Model", "Let clients have the engine fetch images from any web URL.")
    ] = False,
    reasoning_parser: flags.ReasoningParser = None,
    tool_call_parser: flags.ToolCallParser = None,
    parser_path: flags.Path = "unified",
    markers: flags.Markers = "token",
    repairs: flags.Repairs = True,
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
    episodes: Annotated[
        str | None, flag("--episodes", "Episodes", "Keep episodes in this SQLite file, or at this postgresql:// URL.")
    ] = None,
    trainer_key: Annotated[
        str | None, flag("--trainer-key", "Episodes", "Opens, reads, finishes and removes them. Default: in PATH.key.")
    ] = None,
    episode_ttl: Annotated[
        float | None, flag("--episode-ttl", "Episodes", "Remove one after so many seconds without a change.", min=1)
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Each flag is also a variable: --api-key is TOKENKEEP_API_KEY."""
    given = locals()
    from ..episodes.opening import is_url

    settings = Settings(flags.model_settings(given), flags.engine_settings(given), fill(ServerSettings, given))
    if replay and (record or episodes or settings.model != ModelSettings() or settings.engine != _ENGINE):
        raise CommandError(
            "--replay answers as the recordings did, so it takes no --record, --episodes, engine, model or parser flag"
        )
    for name, value in ("--api-key", api_key), ("--trainer-key", trainer_key), ("--episodes", episodes):
        if value is not None and not value.strip():
            raise CommandError(f"{name} is empty")
    if (trainer_key or episode_ttl) and not episodes:
        raise CommandError("--trainer-key and --episode-ttl need --episodes")
    if episodes and is_url(episodes) and not trainer_key:
        raise CommandError("a store in PostgreSQL needs --trainer-key, the same on every host")
    if trainer_key and api_key and trainer_key.strip() == api_key.strip():
        raise CommandError("--trainer-key must differ from --api-key, which the harness has")
    from ..server.run import serve as run

    run(settings)
