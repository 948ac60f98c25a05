"""Images in a prompt: as markers while it is text, and then as runs of the pad token, as long as the engine's."""

import re
import secrets
from collections import Counter
from itertools import groupby, pairwise

from msgspec.json import encode

from ..core.conversation import Conversation
from ..core.messages import Message
from ..errors import ApiError, bad_request
from ..model.images import ImageSpan, PlacedImage, with_images_as_text
from ..model.model import Model
from ..model.vision import Vision


class PadsMismatch(ApiError):
    """Tokens that were not rendered just now do not go with the conversation's images."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(400, "invalid_request", f"{param}: {problem}", param)


def vision_for(model: Model, image: PlacedImage) -> Vision:
    if not model.vision:
        raise bad_request(image.param, f"{model.name} takes no images: its config.json names no token for them")
    return model.vision


def markers_for(model: Model, images: list[PlacedImage], variables: dict[str, object]) -> list[str]:
    vision = vision_for(model, images[0])
    markers = vision.markers(len(images), variables)
    if markers is None:
        problem = f"the chat template of {model.name} does not put one {vision.pad_text} in an image's place"
        raise bad_request(images[0].param, f"{problem}, so images are not supported")
    return markers


class ImagePrompt:
    def __init__(self, model: Model, conversation: Conversation) -> None:
        self._model = model
        self._conversation = conversation
        self._vision = vision_for(model, conversation.images[0])
        for each in conversation.images:
            if each.image.tokens is None:
                raise bad_request(each.param, "only `tokenkeep serve` takes images")
        self._check_texts()
        self._ordered = self._in_prompt_order() if conversation.messages else conversation.images

    def with_markers(self) -> list[Message]:
        """The messages, with the template's own text for each image."""
        conversation = self._conversation
        markers = markers_for(self._model, self._ordered, conversation.variables)
        texts = {each.param: marker for each, marker in zip(self._ordered, markers, strict=True)}
        exempt = self._model.template.escaper.exempt
        return with_images_as_text(conversation.messages, conversation.images, lambda each: exempt(texts[each.param]))

    def expand(self, ids: list[int]) -> tuple[list[int], tuple[ImageSpan, ...]]:
        """In `ids`, an image has one pad, or all of them if it is among tokens that were given."""
        pad, param = self._vision.pad, _given_param(self._conversation)
        runs = [list(run) for _, run in groupby(ids, pad.__eq__)]
        found, wanted = sum(run[0] == pad for run in runs), len(self._ordered)
        if found != wanted:
            raise PadsMismatch(param, f"the tokens have places for {found} images, and the messages have {wanted}")
        expanded: list[int] = []
        spans: list[ImageSpan] = []
        for run in runs:
            if run[0] != pad:
                self._check_tokens(run)
                expanded += run
                continue
            image = self._ordered[len(spans)].image
            assert image.tokens
            if len(run) not in (1, image.tokens):
                problem = (
                    f"image {len(spans) + 1} has {len(run)} tokens here, and the engine makes {image.tokens} of it"
                )
                raise PadsMismatch(param, f"{problem}: are these the tokens of another image?")
            spans.append(ImageSpan(image, len(expanded), len(expanded) + image.tokens))
            expanded += [pad] * image.tokens
        return expanded, tuple(spans)

    def _in_prompt_order(self) -> list[PlacedImage]:
        """Results are put in the order of their calls, and a template may move more. A word shows where each goes."""
        conversation = self._conversation
        stem = f"image{secrets.token_hex(12)}"
        words = {each.param: f"{stem}n{number}n" for number, each in enumerate(conversation.images)}
        messages = with_images_as_text(conversation.messages, conversation.images, lambda each: words[each.param])
        text = self._model.template.render(
            messages,
            conversation.tools,
            conversation.variables,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message and messages[-1]["role"] == "assistant",
        )
        numbers = [int(number) for number in re.findall(rf"{stem}n(\d+)n", text)]
        counts = Counter(numbers)
        for number, each in enumerate(conversation.images):
            if counts[number] != 1:
                raise bad_request(each.param, "the model's chat template does not show this image exactly once")
        return [conversation.images[number] for number in numbers]

    def _check_texts(self) -> None:
        """Escaping would not do: for many models the engine decodes a prompt with images, and finds pads in that."""
        conversation = self._conversation
        fields: dict[str, object] = {f"messages[{index}]": each for index, each in enumerate(conversation.messages)}
        fields |= {f"tools[{index}]": each for index, each in enumerate(conversation.tools)}
        fields["chat_template_kwargs"] = conversation.variables
        for param, value in fields.items():
            if text := self._pad_in(encode(value)):
                raise bad_request(param, _taken_for_media(text))

    def _check_tokens(self, ids: list[int]) -> None:
        if text := self._pad_in(self._model.vocabulary.join(ids)):
            raise PadsMismatch(_given_param(self._conversation), _taken_for_media(text))

    def _pad_in(self, data: bytes) -> str | None:
        texts = self._vision.pad_text, *self._vision.other_pad_texts
        return next((text for text in texts if text.encode() in data), None)


def refuse_lost_images(model: Model, conversation: Conversation, given: list[int]) -> None:
    """Without its image, the engine would read an image's tokens as nonsense, and say nothing."""
    vision = model.vision
    if vision and not conversation.images and vision.pad in given and (vision.pad, vision.pad) in pairwise(given):
        raise bad_request(_given_param(conversation), "the tokens have an image's, and the messages have no image")


def _given_param(conversation: Conversation) -> str:
    if conversation.prompt_ids is not None:
        return "input_ids"
    return "required_prefix_token_ids" if conversation.prefix_ids else "messages"


def _taken_for_media(text: str) -> str:
    return f"this holds {text}, which in a request with images the engine would take for the place of one more"
