"""The floor, a relay that copies bytes and reads none: `python -m benchmarks.relay PORT ENGINE_PORT`."""

import asyncio
import sys
from typing import cast

import uvloop


class _End(asyncio.Protocol):
    other: asyncio.Transport

    def data_received(self, data: bytes) -> None:
        self.other.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.other.close()


class _ClientEnd(_End):
    def __init__(self, engine_port: int) -> None:
        self._engine_port = engine_port
        self._early: list[bytes] | None = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connecting = asyncio.create_task(self._connect(cast(asyncio.Transport, transport)))

    def data_received(self, data: bytes) -> None:
        if self._early is None:
            self.other.write(data)
        else:
            self._early.append(data)

    async def _connect(self, client: asyncio.Transport) -> None:
        self.other, end = await asyncio.get_running_loop().create_connection(_End, "127.0.0.1", self._engine_port)
        end.other = client
        self.other.writelines(self._early or ())
        self._early = None


async def _main(port: int, engine_port: int) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _ClientEnd(engine_port), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1]), int(sys.argv[2])))
