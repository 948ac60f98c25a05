"""The images of turns. Each is stored once, however many turns and episodes have it."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import DecodeError

from ...core.messages import ImageSpan
from ...core.sample import StoredImage
from .database import Execute, Rows, Statement

_OF_EPISODE = "FROM turns CROSS JOIN turn_images WHERE episode = :episode AND turn = key"
_DIGESTS = f"SELECT turn_images.digest {_OF_EPISODE}"

PLACES = f"SELECT prompt, turn_images.digest, start, start + tokens {_OF_EPISODE} ORDER BY start"
FILES = f"SELECT digest, media_type, bytes FROM images WHERE digest IN ({_DIGESTS})"


def adding(turn: str, values: Mapping[str, Any], spans: Sequence[ImageSpan]) -> Iterator[Statement]:
    """`turn` is the end of a query that finds the prompt's first choice with these `values`."""
    # An update that changes nothing locks the image, so that removing another episode cannot delete it meanwhile.
    storing = f"""
        INSERT INTO images SELECT :digest, :media_type, :bytes {turn}
        ON CONFLICT (digest) DO UPDATE SET media_type = excluded.media_type WHERE FALSE
    """
    for digest, url in sorted({span.image.digest: span.image.url for span in spans}.items()):
        media_type, _, encoded = url.removeprefix("data:").partition(";base64,")
        yield storing, {**values, "digest": digest, "media_type": media_type, "bytes": base64.b64decode(encoded)}
    for image, start, end in spans:
        place = {"start": start, "tokens": end - start, "digest": image.digest}
        yield f"INSERT INTO turn_images SELECT turns.key, :start, :tokens, :digest {turn}", {**values, **place}


def lock(execute: Execute, episode: int) -> list[str]:
    """Locks the images of an episode that is about to be removed, and returns their digests."""
    query = f"SELECT digest FROM images WHERE digest IN ({_DIGESTS}) ORDER BY digest FOR UPDATE"
    (rows,) = execute((query, {"episode": episode}))
    return [digest for (digest,) in rows]


def removing_unused(digests: list[str]) -> Statement:
    is_used = "EXISTS (SELECT 1 FROM turn_images WHERE turn_images.digest = images.digest)"
    return f"DELETE FROM images WHERE digest IN :digests AND NOT {is_used}", {"digests": digests}


def reader(files: Rows) -> Callable[[str], tuple[str, bytes]]:
    """It gives a digest's media type and bytes."""
    by_digest = {digest: (media_type, data) for digest, media_type, data in files}

    def read(digest: str) -> tuple[str, bytes]:
        if digest not in by_digest:
            raise DecodeError(f"the image {digest} is missing")
        return by_digest[digest]

    return read


def by_prompt(places: Rows, files: Rows) -> dict[int, list[StoredImage]]:
    """By the key of the prompt that added them."""
    images: dict[int, list[StoredImage]] = {}
    read = reader(files)
    for prompt, digest, start, end in places:
        images.setdefault(prompt, []).append(StoredImage(*read(digest), start, end))
    return images
