"""Asks a server for a chat reply, and keeps its bytes as they came."""

import json
import sys
from contextlib import suppress
from http.client import HTTPException, IncompleteRead
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ..errors import CommandError
from ..terminal import printable

_TIMEOUT = 600


def fetch(url: str, api_key: str | None, fields: dict[str, Any]) -> str:
    """`url` may be the server's root, its `/v1`, or the chat route."""
    if not url.startswith(("http://", "https://")):
        raise CommandError("--url takes a URL such as http://127.0.0.1:8000")
    base = url.rstrip("/").removesuffix("/chat/completions")
    base += "" if base.endswith("/v1") else "/v1"
    body = {"logprobs": True, "return_token_ids": True, **fields}
    if body["stream"]:
        body.setdefault("stream_options", {"include_usage": True})
    if not body.get("model"):
        body["model"] = "default"
        with suppress(ValueError, LookupError, TypeError):
            body["model"] = json.loads(_request(f"{base}/models", api_key)[1])["data"][0]["id"]
    status, text = _request(f"{base}/chat/completions", api_key, body)
    if status in (400, 422) and "return_token_ids" in text:
        print("The server refuses return_token_ids, so asking again without it.", file=sys.stderr)
        del body["return_token_ids"]
        status, text = _request(f"{base}/chat/completions", api_key, body)
    if status != 200:
        raise CommandError(f"the server answered {status}: {printable(text[:1000])}")
    return text


def _request(url: str, api_key: str | None, body: dict[str, Any] | None = None) -> tuple[int, str]:
    try:
        request = Request(url, json.dumps(body).encode() if body else None, {"content-type": "application/json"})
        if api_key:
            request.add_unredirected_header("authorization", f"Bearer {api_key}")
        with urlopen(request, timeout=_TIMEOUT) as response:
            status, data = response.status, response.read()
    except HTTPError as error:
        status, data = error.code, error.read()
    except IncompleteRead as error:  # a stream that broke off is just what there is to see
        status, data = 200, error.partial
    except (OSError, HTTPException, ValueError) as error:
        raise CommandError(f"cannot reach the server at --url: {getattr(error, 'reason', error)}") from None
    return status, data.decode(errors="replace")
