"""The one way from a conversation to prompt IDs."""

from typing import NamedTuple

from msgspec.structs import replace

from tokenkeep.events import Notice

from ..core.conversation import Conversation, Past
from ..core.messages import TOKEN_KEYS
from ..core.packed import Packed, pack
from ..errors import TooLong, bad_request
from ..model.images import ImageSpan
from ..model.model import Model
from .extending import extend
from .images import ImagePrompt, refuse_lost_images
from .prefix_check import check_prefix


class BuiltPrompt(NamedTuple):
    packed: Packed
    warnings: list[Notice]
    images: tuple[ImageSpan, ...] = ()

    @property
    def ids(self) -> list[int]:
        return self.packed.tolist()


def build_prompt(model: Model, conversation: Conversation, most: int | None = None) -> BuiltPrompt:
    """A conversation that is plainly more than `most` tokens is refused before all the work is done."""
    if not conversation.images:
        return _build(model, conversation, most)
    images = ImagePrompt(model, conversation)
    built = _build(model, conversation, most, images)
    ids, spans = images.expand(built.ids)
    return BuiltPrompt(pack(ids), built.warnings, spans)


def _build(
    model: Model, conversation: Conversation, most: int | None, images: ImagePrompt | None = None
) -> BuiltPrompt:
    if conversation.prompt_ids is not None:
        model.check_ids("input_ids", conversation.prompt_ids)
        if not conversation.messages:
            refuse_lost_images(model, conversation, conversation.prompt_ids)
        return BuiltPrompt(pack(conversation.prompt_ids), [])
    messages = conversation.messages
    if most is not None and len(messages) > most:
        raise TooLong(len(messages), most)  # each has at least one token
    if conversation.continue_final_message and messages[-1]["role"] != "assistant":
        raise bad_request("continue_final_message", "the final message must be the assistant's")
    if conversation.continue_final_message and "tool_calls" in messages[-1]:
        raise bad_request("continue_final_message", "a message with tool calls cannot be continued")
    shown = replace(conversation, messages=images.with_markers()) if images else conversation
    if past := conversation.past:
        goes_on = conversation.continue_final_message and past.turn == len(messages) - 1
        return BuiltPrompt(pack(past.ids) if goes_on else extend(model, shown, *past, most).ids, [])
    if past := _given_past(model, conversation):
        prefix = list(past.ids)
        refuse_lost_images(model, conversation, prefix)
        extended = extend(model, shown, *past, most)
        mismatch = check_prefix(model, prefix, messages[: past.turn + 1], extended)
        return BuiltPrompt(extended.ids, [mismatch] if mismatch else [])
    text = model.template.render_for(conversation, shown.messages)
    return BuiltPrompt(model.encoder.encode_packed(text, most=most), [])


def _given_past(model: Model, conversation: Conversation) -> Past | None:
    """Through the assistant's last turn whose tokens the client gives."""
    messages = conversation.messages
    whole_messages = messages[:-1] if conversation.continue_final_message else messages
    turns = [index for index, message in enumerate(whole_messages) if message["role"] == "assistant"]
    if prefix := conversation.prefix_ids:
        if not turns:
            raise bad_request("required_prefix_token_ids", "messages has no turn of the assistant's for these to end")
        model.check_ids("required_prefix_token_ids", prefix)
        return Past(turns[-1], prefix)
    for turn in reversed(turns):
        given = {key: messages[turn].get(key) for key in TOKEN_KEYS}
        if any(given.values()):
            prefix = []
            for key, ids in given.items():
                if not isinstance(ids, list):
                    raise bad_request(f"messages[{turn}].{key}", "expected a list of token IDs")
                model.check_ids(f"messages[{turn}].{key}", ids)
                prefix += ids
            return Past(turn, prefix)
    return None
