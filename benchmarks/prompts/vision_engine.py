"""The scripted engine for a model that takes images: `python -m benchmarks.prompts.vision_engine PORT PAD`."""

import asyncio
import sys

import msgspec
import uvloop
from aiohttp import web

from ..engine import Engine, _Events

_IMAGE_TOKENS = 256


class _VisionEngine(Engine):
    """It repeats each image's pad token as SGLang does, and tells the result when it is asked to."""

    def __init__(self, pad: int) -> None:
        super().__init__()
        self._pad = pad

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        prompt, place = body["input_ids"], 0
        for _ in body.get("image_data", ()):
            place = prompt.index(self._pad, place)
            prompt[place : place + 1] = [self._pad] * _IMAGE_TOKENS
            place += _IMAGE_TOKENS
        if body.get("return_prompt_token_ids"):
            info = {"finish_reason": {"type": "length"}, "prompt_tokens": len(prompt), "completion_tokens": 0}
            return web.json_response({"text": "", "output_ids": [], "prompt_token_ids": prompt, "meta_info": info})
        events = _Events(self.script(0).ids, body)
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        async for position in self.positions(0):
            await stream.write(b"data: %s\n\n" % events.of(position, position + 1))
        await stream.write_eof(b"data: [DONE]\n\n")
        return stream


async def _main(port: int, pad: int) -> None:
    await _VisionEngine(pad).listen(port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1]), int(sys.argv[2])))
