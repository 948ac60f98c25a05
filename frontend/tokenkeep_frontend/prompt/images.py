"""Images in a prompt: as markers while it is text, and then as runs of the pad token, as long as the engine's.

A model's config names the pad token, and its template shows what stands around that.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.json import encode
from msgspec.structs import replace

from ..core.conversation import Conversation
from ..core.messages import Image, ImageSpan
from ..core.packed import Packed, pack
from ..errors import TextOnly, bad_request
from .escaping import as_written
from .extending import Unextendable
from .template import Template

_PAD_KEYS = ("image_token_id", "image_token_index", "media_placeholder_token_id")
_OTHER_MEDIA_KEYS = ("video_token_id", "video_token_index", "audio_token_id", "audio_token_index")
_WORD = f"image{secrets.token_hex(12)}"


class Vision:
    def __init__(self, template: Template, config: dict[str, Any]) -> None:
        self._template = template
        self._vocabulary = vocabulary = template.encoder.vocabulary

        def tokens(keys: tuple[str, ...]) -> list[int]:
            return [config[key] for key in keys if type(config.get(key)) is int and config[key] in vocabulary.added]

        pads = tokens(_PAD_KEYS)[:1]
        self.pad = pads[0] if pads else None
        """The pad token. The engine is sent one per image, and repeats it for each of the image's tokens."""
        self._pad_texts = [vocabulary.pieces[token].decode() for token in (*pads, *tokens(_OTHER_MEDIA_KEYS))]
        self._has_shown_one = False

    def check(self, image: Image) -> None:
        """Raises `TextOnly` if the model takes no images."""
        if not self._has_shown_one:
            self.markers([image], {})
            self._has_shown_one = True

    def markers(self, images: list[Image], variables: dict[str, Any]) -> list[str]:
        """The template's text for each image. The texts may differ, since a template may number the images."""
        if self.pad is None:
            raise TextOnly(images[0].where, "this model takes no images: its config.json names no token for them")
        word, pad = {"type": "text", "text": _WORD}, self._pad_texts[0]
        parts = [word, *[{"type": "image"}, word] * len(images)]
        markers = self._template.apply([{"role": "user", "content": parts}], variables).split(_WORD)[1:-1]
        if len(markers) != len(images) or any(marker.count(pad) != 1 for marker in markers):
            problem = f"this model's chat template does not put one {pad} in an image's place"
            raise TextOnly(images[0].where, f"{problem}, so images are not supported")
        return markers

    def as_text(
        self, conversation: Conversation, render: Callable[[Conversation], str]
    ) -> tuple[Conversation, list[Image]]:
        """The conversation with the template's own text for each image, and the images in the prompt's order."""
        images = conversation.images
        markers = self.markers(images, conversation.variables)
        if conversation.is_given_whole:
            return conversation, images
        images = self._in_prompt_order(conversation, render)
        texts = dict(zip(images, map(self._template.escaper.exempt, markers), strict=True))
        return replace(conversation, messages=conversation.with_images_as_text(texts.__getitem__)), images

    def expand(
        self, conversation: Conversation, images: list[Image], ids: Packed
    ) -> tuple[Packed, tuple[ImageSpan, ...]]:
        """Repeat each image's pad to its full length. In `ids`, only an image in the prefix may have all its pads."""
        assert self.pad is not None
        param = conversation.prefix.where if conversation.prefix and conversation.prefix.from_client else "messages"
        edges = np.flatnonzero(np.diff(np.asarray(ids) == self.pad, prepend=False, append=False)).tolist()
        starts, ends = edges[::2], edges[1::2]
        if len(starts) != len(images):
            problem = f"the tokens have places for {len(starts)} images, and the messages have {len(images)}"
            raise Unextendable(param, problem)
        between = [ids[start:end] for start, end in zip([0, *ends], [*starts, len(ids)], strict=True)]
        if conversation.prefix:
            for run in between:
                if text := self._pad_in(self._vocabulary.join(run).decode(errors="replace")):
                    raise Unextendable(param, _taken_for_media(text))
        expanded, spans = between[0], list[ImageSpan]()
        for image, start, end, after in zip(images, starts, ends, between[1:], strict=True):
            count = conversation.image_tokens.get(image.identity)
            if count is None:
                raise bad_request(image.where, "only `tokenkeep serve` takes images")
            if end - start not in (1, count):
                problem = f"image {len(spans) + 1} has {end - start} tokens here, and the engine makes {count} of it"
                raise Unextendable(param, f"{problem}: are these the tokens of another image?")
            spans.append(ImageSpan(image, len(expanded), len(expanded) + count))
            expanded += pack([self.pad]) * count + after
        return expanded, tuple(spans)

    def refuse_lost_images(self, ids: Sequence[int], where: str) -> None:
        """Refuse image tokens in a request without images. The engine would silently read them as nonsense."""
        if self.pad is not None and self.pad in ids and (self.pad, self.pad) in pairwise(ids):
            raise bad_request(where, "the tokens have an image's, and the messages have no image")

    def _in_prompt_order(self, conversation: Conversation, render: Callable[[Conversation], str]) -> list[Image]:
        """Find the order by rendering a word for each image, since reshaping and the template may move messages."""
        images = conversation.images
        words = {image: f"{_WORD}n{number}n" for number, image in enumerate(images)}
        text = render(replace(conversation, messages=conversation.with_images_as_text(words.__getitem__)))
        # Escaping cannot help: for many models, the engine decodes a prompt with images and looks for pads in the text.
        if pad := self._pad_in(as_written(text)):
            raise bad_request(_field_with(pad, conversation), _taken_for_media(pad))
        numbers = [int(number) for number in re.findall(rf"{_WORD}n(\d+)n", text)]
        counts = Counter(numbers)
        for number, image in enumerate(images):
            if counts[number] != 1:
                raise bad_request(image.where, "the model's chat template does not show this image exactly once")
        return [images[number] for number in numbers]

    def _pad_in(self, text: str) -> str | None:
        return next((pad for pad in self._pad_texts if pad in text), None)


def _field_with(text: str, conversation: Conversation) -> str:
    fields: list[tuple[str, Any]] = [(message.where, message) for message in conversation.messages]
    fields += zip(conversation.tools.places, conversation.tools.definitions, strict=False)
    fields.append(("chat_template_kwargs", conversation.variables))
    return next((where for where, value in fields if text.encode() in encode(value)), "messages")


def _taken_for_media(text: str) -> str:
    return f"this holds {text}, which in a request with images the engine would take for the place of one more"
