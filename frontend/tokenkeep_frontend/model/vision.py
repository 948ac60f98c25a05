"""How a model marks an image: its config names the pad token, and its template shows what stands around that."""

from typing import Any

from tokenkeep import Vocabulary

from ..prompt.template import Template

_PAD_KEYS = ("image_token_id", "image_token_index", "media_placeholder_token_id")
_OTHER_MEDIA_KEYS = ("video_token_id", "video_token_index", "audio_token_id", "audio_token_index")
_WORD = "sampleword"


class Vision:
    def __init__(self, template: Template, vocabulary: Vocabulary, pad: int, other_pads: list[int]) -> None:
        self.pad = pad
        """The engine is sent one for each image, and repeats it for each of the image's tokens."""
        self.pad_text = vocabulary.pieces[pad].decode(errors="replace")
        self.other_pad_texts = [vocabulary.pieces[token].decode(errors="replace") for token in other_pads]
        """For video and audio."""
        self._template = template

    def markers(self, count: int, variables: dict[str, Any]) -> list[str] | None:
        """The text for each of so many images, since a template may number them. None if it shows none in place."""
        word = {"type": "text", "text": _WORD}
        parts = [word, *[{"type": "image"}, word] * count]
        markers = self._template.sample([{"role": "user", "content": parts}], variables).split(_WORD)[1:-1]
        has_pads = len(markers) == count and all(marker.count(self.pad_text) == 1 for marker in markers)
        return markers if has_pads else None


def find_vision(config: dict[str, Any], template: Template, vocabulary: Vocabulary) -> Vision | None:
    """None for a model that reads only text."""

    def tokens(keys: tuple[str, ...]) -> list[int]:
        return [config[key] for key in keys if type(config.get(key)) is int and config[key] in vocabulary.added]

    pads = tokens(_PAD_KEYS)
    if not pads:
        return None
    return Vision(template, vocabulary, pads[0], [token for token in tokens(_OTHER_MEDIA_KEYS) if token != pads[0]])
