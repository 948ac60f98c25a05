"""What the flags say."""

from msgspec import Struct

from tokenkeep.options import MarkerMode, ParserPath

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ModelSettings(Struct, frozen=True, kw_only=True):
    model: str | None = None
    served_model_name: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    """The path of a Jinja file that replaces the model's template."""
    max_model_len: int | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    """For both parsers, None means detect it, and "none" means that there is none."""
    parser_path: ParserPath = "unified"
    markers: MarkerMode = "token"
    repairs: bool = True
    escape_special_tokens: bool | None = None
    """Whether markers in messages are tokenized as plain text. None escapes only those that could forge a turn."""
    allow_image_urls: bool = False
    follow_engine: bool = True
    """Whether to take the engine's template, revision and defaults. Only a resumed `collect` turns this off."""
    fast_encoder: bool = True
    """Whether to use fastokens and the cache. Only a server has enough long prompts to repay them, so it is no flag."""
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
    """The file that the trainer's key was read from, if no flag gave the key. This is not a flag."""
    first_revision: int = 0
    """The revision of the store's `Control` when the server started. This is not a flag."""
    episode_ttl: float | None = None


class Settings(Struct, frozen=True):
    model: ModelSettings = ModelSettings()
    engine: EngineSettings = EngineSettings()
    server: ServerSettings = ServerSettings()
