"""Reads each dialect's image parts as `Image`s.

The engine would open any path that it is given, so only web URLs and the data of known image formats get past.
"""

import base64
import re
from collections.abc import Callable

from msgspec.json import encode

from ..core import limits
from ..core.messages import Image
from ..errors import ApiError, bad_request
from .body import Fields, object_in, string_in

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_OTHER_MEDIA = {
    **dict.fromkeys(["document", "file", "input_file"], "document"),
    **dict.fromkeys(["input_audio", "audio_url"], "sound"),
    "video_url": "video",
}


def in_result(part: Fields, where: str, image_type: str, read: Callable[[Fields, str], Image]) -> Image | None:
    """Read a media part of a tool's result, or return None if the part is of another type.

    The client does not choose what a tool returns, so a bad image is not refused here. Its `problem` is set instead.
    """
    kind = part.get("type")
    if isinstance(kind, str) and kind in _OTHER_MEDIA:
        return Image(b'""', None, where, kind=_OTHER_MEDIA[kind])
    if kind != image_type:
        return None
    try:
        return read(part, where)
    except ApiError as error:
        return Image(b'""', None, error.param or where, problem=error.message.removeprefix(f"{error.param}: "))


def chat_image(part: Fields, where: str) -> Image:
    if isinstance(part.get("image_url"), str):  # an older form, which some clients still send
        return _from_url(part["image_url"], where, "image_url")
    given, inner = object_in(part, "image_url", where), f"{where}.image_url"
    if others := given.keys() - {"url", "detail"}:
        raise bad_request(f"{inner}.{min(others)}", "this is not supported")
    _check_detail(given, inner)
    return _from_url(string_in(given, "url", inner), where, "image_url.url")


def responses_image(part: Fields, where: str) -> Image:
    if part.get("file_id"):
        raise bad_request(f"{where}.file_id", "this server keeps no files: send the image as a data: URL")
    _check_detail(part, where)
    return _from_url(string_in(part, "image_url", where), where, "image_url")


def messages_image(block: Fields, where: str) -> Image:
    source, inner = object_in(block, "source", where), f"{where}.source"
    if source.get("type") == "base64":
        return _from_base64(string_in(source, "data", inner), where, "source.data")
    if source.get("type") == "url":
        return _from_url(string_in(source, "url", inner), where, "source.url")
    raise bad_request(f"{inner}.type", "expected base64 or url")


def _check_detail(fields: Fields, where: str) -> None:
    if fields.get("detail") not in (None, "auto", "high"):
        raise bad_request(f"{where}.detail", "expected auto or high: the engine alone decides an image's resolution")


def _from_url(url: str, where: str, field: str) -> Image:
    if url.startswith(("http://", "https://")):  # The engine takes only a lower-case scheme for a web URL.
        return Image(encode(url), None, where)
    head, _, encoded = url.partition(",")
    if not head.lower().startswith("data:") or not head.lower().endswith(";base64"):
        raise bad_request(
            f"{where}.{field}", "expected a URL like data:image/png;base64,...; paths and other schemes are refused"
        )
    return _from_base64(encoded, where, field)


def _from_base64(encoded: str, where: str, field: str) -> Image:
    """Check the image's bytes, and write a new `data:` URL from them.

    That URL has no dot, so the engine cannot take its end for a file extension.
    """
    try:
        data = base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise bad_request(f"{where}.{field}", "this is not valid base64") from None
    if len(data) > limits.IMAGE_BYTES:
        raise bad_request(
            f"{where}.{field}", f"this image has {len(data)} bytes, and the limit is {limits.IMAGE_BYTES}"
        )
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return Image.of(media_type, data, where)
    raise bad_request(f"{where}.{field}", "expected a PNG, JPEG, GIF or WebP image")
