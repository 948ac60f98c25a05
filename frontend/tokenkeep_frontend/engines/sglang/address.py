"""Where an engine is, and the key that it wants."""

import ssl
from contextlib import suppress
from functools import cache
from urllib.parse import quote, urlsplit

from ...errors import CommandError


@cache
def default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Address:
    def __init__(self, url: str, key: str | None, key_flag: str = "--backend-api-key") -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        port = None
        with suppress(ValueError):
            parts = urlsplit(self.url)
            port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if (
            not port
            or parts.scheme not in ("http", "https")
            or not parts.hostname
            or "@" in parts.netloc
            or parts.query
        ):
            raise CommandError("--backend takes a URL such as http://127.0.0.1:30000; a key goes in --backend-api-key")
        key = (key or "").strip()
        if not key.isprintable():
            raise CommandError(f"{key_flag} holds a control character")
        self.host, self.port, self.authority = parts.hostname, port, parts.netloc
        self.path = quote(parts.path, safe="/%")
        self.tls = default_tls() if parts.scheme == "https" else None
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
