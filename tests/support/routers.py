"""Stand-ins for routers, each with the habits that tokenkeep has to allow for. They take their engines in turn."""

import asyncio
from contextlib import suppress

from aiohttp import ClientError, ClientSession, web

from .engine import Loopback


class _Router(Loopback):
    def __init__(self, *urls):
        super().__init__()
        self.urls = list(urls)

    def _next_url(self, request):
        return self.urls[len(self.paths) % len(self.urls)] + request.path


class SglangRouter(_Router):
    """It passes on streams and hang-ups, but few routes. It does not notice that an engine has died."""

    has_open_circuits = False
    unhealthy = ()

    async def _handle(self, request):
        self.paths.append(request.path)
        if request.path == "/workers":
            workers = [{"url": url, "is_healthy": url in self.urls} for url in (*self.urls, *self.unhealthy)]
            return web.json_response({"workers": workers})
        if request.path == "/readiness":
            return web.Response(status=200 if self.urls else 503)
        if request.path != "/generate":
            return web.Response(status=404)
        if self.has_open_circuits:
            return web.json_response({"error": {"code": "no_available_workers"}}, status=503)
        async with ClientSession() as client, client.post(self._next_url(request), data=await request.read()) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            return response


class MilesRouter(_Router):
    """It passes on every route but its list, once the whole answer is in, and no hang-up."""

    listed = None
    """What it calls its engines, if not their real URLs."""

    async def _handle(self, request):
        self.paths.append(request.path)
        if request.path == "/list_workers":
            return web.json_response({"urls": self.listed or self.urls})
        if not self.urls:
            return web.Response(status=500)
        return await asyncio.shield(self._pass_on(request.method, self._next_url(request), await request.read()))

    async def _pass_on(self, method, url, body):
        with suppress(ClientError):
            async with ClientSession() as client, client.request(method, url, data=body) as answer:
                return web.Response(body=await answer.read(), status=answer.status)
        return web.Response(status=500)
