"""What the flags say."""

from msgspec import Struct

from tokenkeep.options import MarkerMode, ParserPath

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ModelSettings(Struct, frozen=True, kw_only=True):
    model: str | None = None
    served_model_name: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    """A file's path."""
    max_model_len: int | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    """For both parsers, None means detect it, and "none" means that there is none."""
    parser_path: ParserPath = "unified"
    markers: MarkerMode = "token"
    repairs: bool = True
    escape_special_tokens: bool | None = None
    """None makes text of the markers that could forge a turn."""
    allow_image_urls: bool = False
    follow_engine: bool = True
    """Take the engine's template, revision and defaults. It is no flag: only a resumed `collect` does otherwise."""
    fast_encoder: bool = True
    """No flag either. Only a server has enough long prompts to repay its memory and its seconds of loading."""
    cache_mb: int = 128

    @property
    def cache_bytes(self) -> int:
        return self.cache_mb << 20 if self.fast_encoder else 0


class EngineSettings(Struct, frozen=True, kw_only=True):
    backend: str | None = None
    backend_api_key: str | None = None
    backend_admin_key: str | None = None
    connect_timeout: float = 10
    idle_timeout: float = 7200
    resume_timeout: float = 0
    stream_interval: int | None = None
    gather_ms: float = 100


class ServerSettings(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    api_key: str | None = None
    max_body_bytes: int = 64 << 20
    max_requests: int = 4096
    client_timeout: float = 120
    drain_timeout: float = 3600
    record: str | None = None
    replay: str | None = None
    episodes: str | None = None
    trainer_key: str | None = None
    trainer_key_file: str | None = None
    """No flag: where the key came from, if none gave it."""
    first_revision: int = 0
    """No flag: that of the store's control when the server started."""
    episode_ttl: float | None = None


class Settings(Struct, frozen=True):
    model: ModelSettings = ModelSettings()
    engine: EngineSettings = EngineSettings()
    server: ServerSettings = ServerSettings()
