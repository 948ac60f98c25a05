"""A small model that takes images, and images for it."""

import base64
import json
import struct
import zlib

from aiohttp import web
from tokenizers import Tokenizer

from . import models
from .engine import Engine, Script, event

START, PAD, END, VIDEO = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
MARKER = START + PAD + END
_PARTS = """
  {%- if message.content is string -%}{{- message.content -}}{%- else -%}
    {%- for part in message.content or [] -%}
      {%- if part.type == "image" -%}
        {%- set last.images = last.images + 1 -%}
        {{- ("Picture " ~ last.images ~ ": " if add_vision_id else "") ~ "MARKER" -}}
      {%- else -%}{{- part.text -}}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
""".replace("MARKER", MARKER)
TEMPLATE = models.TEMPLATE.replace("question=0", "question=0, images=0").replace("{{- message.content -}}", _PARTS)


def vision_model(folder, template=TEMPLATE):
    models.byte_level(folder, special=[*models.SPECIAL, START, PAD, END, VIDEO], template=template)
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
    names = {"vision_start": START, "image": PAD, "vision_end": END, "video": VIDEO}
    config = json.loads((folder / "config.json").read_text())
    config |= {f"{name}_token_id": token(text) for name, text in names.items()}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def png(width, height=64, shade=0):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    rows = (b"\0" + bytes([shade]) * width) * height
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def picture(width, shade=0):
    """It has a token for each 16 pixels of width, on the scripted engine and on the real one."""
    return data_url(png(width, shade=shade))


def tokens_of(url):
    return int.from_bytes(base64.b64decode(url.partition(",")[2])[16:20]) // 16


def parts(*pieces, dialect="chat"):
    """Content in a dialect's own parts. A piece that starts like a URL is an image."""

    def part(piece):
        if not piece.startswith(("data:", "http:")):
            return {"type": "input_text" if dialect == "responses" else "text", "text": piece}
        if dialect == "chat":
            return {"type": "image_url", "image_url": {"url": piece}}
        if dialect == "responses":
            return {"type": "input_image", "image_url": piece, "detail": "auto"}
        if piece.startswith("http:"):
            return {"type": "image", "source": {"type": "url", "url": piece}}
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": piece.split(",")[1]}}

    return list(map(part, pieces))


def asking(*pieces, dialect="chat"):
    return [{"role": "user", "content": parts(*pieces, dialect=dialect)}]


class VisionEngine(Engine):
    """It expands pads as SGLang does, so that `requests` hold the prompts that a model would have."""

    def __init__(self, model):
        super().__init__(model)
        self.pad = json.loads((model / "config.json").read_text())["image_token_id"]
        self.tokens_of = tokens_of
        self.counted = []
        """The images that it was asked only to count."""
        self.counting = []
        """For each of the next such requests, a function that changes the reply, or an HTTP status."""

    async def _generate(self, request, body):
        images = body.get("image_data", [])
        if images and body["input_ids"].count(self.pad) != len(images):
            return web.Response(status=500)
        counts = iter(map(self.tokens_of, images))
        ids = [t for t in body["input_ids"] for _ in range(next(counts) if t == self.pad and images else 1)]
        body |= {"input_ids": ids}
        if not body.get("return_prompt_token_ids"):
            return await super()._generate(request, body)
        self.counted += images
        change = self.counting.pop(0) if self.counting else dict
        if isinstance(change, int):
            return web.json_response({"error": {"message": "Could not decode image"}}, status=change)
        return web.json_response(change(event(body, Script([], "length"), 0, 0, last=True) | {"prompt_token_ids": ids}))
