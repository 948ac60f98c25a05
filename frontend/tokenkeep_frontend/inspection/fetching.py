"""Asks a server for a reply, and keeps its bytes as they came."""

import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx

from ..errors import CommandError, or_fail
from ..files import parse_saved, write_file
from ..terminal import printable
from .received import Received
from .replies import read_reply

_TIMEOUT = 600
_MAX_TOKENS = 256
_LOGPROBS = "message.output_text.logprobs"
_CHAT = "/chat/completions"
_ROUTES = (_CHAT, "/completions", "/responses", "/messages")


class ServerClient:
    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        """`url` may be the server's root, its `/v1`, or a route that generates."""
        if not url.startswith(("http://", "https://")):
            raise CommandError("--url takes a URL such as http://127.0.0.1:8000")
        if api_key and not (api_key.isprintable() and api_key.isascii()):
            raise CommandError("--api-key holds a character that a header cannot")
        url = url.rstrip("/")
        self._route = next(filter(url.endswith, _ROUTES), _CHAT)
        self._root = url.removesuffix(self._route).removesuffix("/v1")
        self._headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        if self._route == "/messages":
            self._headers |= {"anthropic-version": "2023-06-01", "x-api-key": (api_key or "none").strip()}
        self._model = model or self._first_model()

    def request(self, prompt: str, fields: dict[str, Any], *, stream: bool) -> dict[str, Any]:
        """The body that asks this route for every token. `fields` override it."""
        body: dict[str, Any] = {"model": self._model, "stream": stream, "return_token_ids": True}
        if self._route == "/responses":
            body |= {"input": prompt, "max_output_tokens": _MAX_TOKENS, "include": [_LOGPROBS]}
        elif self._route == "/completions":
            body |= {"prompt": prompt, "max_tokens": _MAX_TOKENS, "logprobs": 1}
        else:
            body |= {"messages": [{"role": "user", "content": prompt}], "max_tokens": _MAX_TOKENS, "logprobs": True}
        body |= fields
        if body["stream"] and self._route.endswith("/completions"):
            body.setdefault("stream_options", {"include_usage": True})
        return body

    def ask(self, body: dict[str, Any], source: str, save: Path | None) -> Received:
        status, data = self._send(f"/v1{self._route}", body)
        if status in (400, 422) and b"return_token_ids" in data:
            print("The server refuses return_token_ids, so asking again without it.", file=sys.stderr)
            status, data = self._send(f"/v1{self._route}", {k: v for k, v in body.items() if k != "return_token_ids"})
        if save:  # first, since a reply that cannot be read is the one most worth keeping
            write_file(save, data)
        text = data.decode(errors="replace")
        if status != 200:
            raise CommandError(f"the server answered {status}: {printable(text[:1000])}")
        received = read_reply(parse_saved(text, source), source)
        has_count = body.get("logprobs") is not None and body["logprobs"] is not False  # on Completions, 0 is one
        received.logprobs_asked = has_count or _LOGPROBS in str(body.get("include"))
        if body.get("separate_reasoning") is False:
            received.parses_reasoning = False
        detokenize = cache(self._detokenize)
        for choice in received.choices.values():
            choice.prompt_text = detokenize(tuple(choice.prompt_ids)) if choice.prompt_ids else None
        return received

    def _detokenize(self, ids: tuple[int, ...]) -> str | None:
        """None if the server has no such route. vLLM answers with `prompt`, and SGLang with `text`."""
        body = {"model": self._model, "tokens": ids, "skip_special_tokens": False}
        with suppress(ValueError, CommandError):
            match json.loads(self._send("/detokenize", body)[1]):
                case {"prompt": str(text)} | {"text": str(text)}:
                    return text
        return None

    def _first_model(self) -> str:
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(self._send("/v1/models")[1])["data"][0]["id"])
        return "default"

    def _send(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        method, url, data = "POST" if body else "GET", self._root + path, bytearray()
        request = httpx.stream(method, url, json=body, headers=self._headers, timeout=_TIMEOUT, follow_redirects=True)
        failing = or_fail("cannot reach the server at --url", (httpx.HTTPError, httpx.InvalidURL, UnicodeError))
        # A stream that broke off is just what there is to see.
        with failing, request as response, suppress(httpx.RemoteProtocolError, httpx.ReadError):
            for part in response.iter_bytes():
                data += part
        return response.status_code, bytes(data)
