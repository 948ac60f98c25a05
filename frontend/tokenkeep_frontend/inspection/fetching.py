"""Asks a server for a chat reply, and keeps its bytes as they came."""

import json
import sys
from contextlib import suppress
from typing import Any

import httpx

from ..errors import CommandError
from ..terminal import printable

_TIMEOUT = 600


def fetch(url: str, api_key: str | None, fields: dict[str, Any]) -> str:
    """`url` may be the server's root, its `/v1`, or the chat route."""
    if not url.startswith(("http://", "https://")):
        raise CommandError("--url takes a URL such as http://127.0.0.1:8000")
    if api_key and not (api_key.isprintable() and api_key.isascii()):
        raise CommandError("--api-key holds a character that a header cannot")
    base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
    body = {"logprobs": True, "return_token_ids": True, **fields}
    if body["stream"]:
        body.setdefault("stream_options", {"include_usage": True})
    headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    with httpx.Client(headers=headers, timeout=_TIMEOUT, follow_redirects=True) as client:
        if not body.get("model"):
            body["model"] = "default"
            with suppress(ValueError, LookupError, TypeError):
                body["model"] = json.loads(_request(client, f"{base}/models")[1])["data"][0]["id"]
        status, text = _request(client, f"{base}/chat/completions", body)
        if status in (400, 422) and "return_token_ids" in text:
            print("The server refuses return_token_ids, so asking again without it.", file=sys.stderr)
            del body["return_token_ids"]
            status, text = _request(client, f"{base}/chat/completions", body)
    if status != 200:
        raise CommandError(f"the server answered {status}: {printable(text[:1000])}")
    return text


def _request(client: httpx.Client, url: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
    data = bytearray()
    try:
        # A stream that broke off is just what there is to see.
        with (
            client.stream("POST" if body else "GET", url, json=body) as response,
            suppress(httpx.RemoteProtocolError, httpx.ReadError),
        ):
            for part in response.iter_bytes():
                data += part
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise CommandError(f"cannot reach the server at --url: {error}") from None
    return response.status_code, data.decode(errors="replace")
