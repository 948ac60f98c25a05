"""The one way from a conversation to prompt IDs."""

from ..errors import bad_request
from .conversation import Conversation
from .messages import Message
from .model import Model
from .next_turn import extend


def build_prompt(model: Model, conversation: Conversation) -> list[int]:
    if conversation.prompt_ids is not None:
        model.check_ids("input_ids", conversation.prompt_ids)
        return conversation.prompt_ids
    messages = conversation.messages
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
        return extend(prefix, messages, turn, render, model.encoder, model.format)
    return model.encoder.encode(render(messages, True))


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
