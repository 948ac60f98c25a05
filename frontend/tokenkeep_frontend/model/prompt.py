"""The one way from a conversation to prompt IDs."""

from typing import NamedTuple

from tokenkeep.events import Notice

from ..errors import bad_request, too_long
from .conversation import Conversation
from .messages import Message
from .model import Model
from .next_turn import extend
from .prefix_check import check_prefix


class BuiltPrompt(NamedTuple):
    ids: list[int]
    warnings: list[Notice]


def build_prompt(model: Model, conversation: Conversation, most: int | None = None) -> BuiltPrompt:
    """A conversation that is plainly more than `most` tokens is refused before all the work is done."""
    if conversation.prompt_ids is not None:
        model.check_ids("input_ids", conversation.prompt_ids)
        return BuiltPrompt(conversation.prompt_ids, [])
    messages = conversation.messages
    if most is not None and len(messages) > most:
        raise too_long(f"there are {len(messages)} messages, and room for {most} tokens")
    if conversation.continue_final_message and messages[-1]["role"] != "assistant":
        raise bad_request("continue_final_message", "the final message must be the assistant's")
    if conversation.continue_final_message and "tool_calls" in messages[-1]:
        raise bad_request("continue_final_message", "a message with tool calls cannot be continued")
    if model.settings.escape_special_tokens:
        messages = [_escaped(model, each) if each["role"] in ("user", "tool") else each for each in messages]

    def render(history: list[Message], whole: bool) -> str:
        return model.template.render(
            history,
            conversation.tools,
            conversation.variables,
            add_generation_prompt=whole and conversation.add_generation_prompt,
            continue_final_message=whole and conversation.continue_final_message,
        )

    if earlier := _earlier_tokens(model, conversation):
        turn, prefix = earlier
        extended = extend(prefix, messages, turn, render, model.encoder, model.format, most)
        mismatch = check_prefix(model, prefix, conversation.messages[: turn + 1], extended)
        return BuiltPrompt(extended.ids, [mismatch] if mismatch else [])
    return BuiltPrompt(model.encoder.encode(render(messages, True), most=most), [])


def _escaped(model: Model, message: Message) -> Message:
    return {key: model.encoder.escape(value) if isinstance(value, str) else value for key, value in message.items()}


def _earlier_tokens(model: Model, conversation: Conversation) -> tuple[int, list[int]] | None:
    """The index of the assistant's last turn whose tokens are given, and those tokens."""
    messages = conversation.messages
    whole_messages = messages[:-1] if conversation.continue_final_message else messages
    turns = [index for index, message in enumerate(whole_messages) if message["role"] == "assistant"]
    if prefix := conversation.prefix_ids:
        if not turns:
            raise bad_request("required_prefix_token_ids", "messages has no turn of the assistant's for these to end")
        model.check_ids("required_prefix_token_ids", prefix)
        return turns[-1], prefix
    for turn in reversed(turns):
        given = {key: messages[turn].get(key) for key in ("prompt_token_ids", "generation_token_ids")}
        if any(given.values()):
            prefix = []
            for key, ids in given.items():
                if not isinstance(ids, list):
                    raise bad_request(f"messages[{turn}].{key}", "expected a list of token IDs")
                model.check_ids(f"messages[{turn}].{key}", ids)
                prefix += ids
            return turn, prefix
    return None
