"""The one way from a request's conversation to prompt IDs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..api.requests import Conversation
from ..errors import bad_request
from .messages import Message, Tool
from .next_turn import extend

if TYPE_CHECKING:
    from ..model import Model


def build_prompt(model: "Model", request: Conversation, messages: list[Message], tools: list[Tool]) -> list[int]:
    if request.continue_final_message and messages[-1]["role"] != "assistant":
        raise bad_request("continue_final_message", "the final message must be the assistant's")
    if request.continue_final_message and "tool_calls" in messages[-1]:
        raise bad_request("continue_final_message", "a message with tool calls cannot be continued")
    if model.settings.escape_special_tokens:
        messages = [_escaped(model, each) if each["role"] in ("user", "tool") else each for each in messages]
    variables = _variables(request)

    def render(conversation: list[Message], whole: bool) -> str:
        return model.template.render(
            conversation,
            tools,
            variables,
            add_generation_prompt=whole and request.add_generation_prompt,
            continue_final_message=whole and request.continue_final_message,
        )

    if earlier := _earlier_tokens(model, request, messages):
        turn, prefix = earlier
        return extend(prefix, messages, turn, render, model.encoder, model.options.tool_call_parser)
    return model.encoder.encode(render(messages, True))


def check_ids(model: "Model", param: str, ids: Iterable[Any]) -> None:
    """A single ID beyond the vocabulary kills SGLang."""
    for token in ids:
        if type(token) is not int or not 0 <= token < model.vocab_size:
            raise bad_request(param, f"{token!r:.40} is not a token ID of this model, which has {model.vocab_size}")


def _variables(request: Conversation) -> dict[str, Any]:
    if (effort := request.reasoning_effort) is None:
        return request.chat_template_kwargs
    # Families switch thinking with one name or the other.
    switches = dict.fromkeys(["thinking", "enable_thinking"], effort != "none")
    return {"reasoning_effort": effort, **switches, **request.chat_template_kwargs}


def _escaped(model: "Model", message: Message) -> Message:
    return {key: model.encoder.escape(value) if isinstance(value, str) else value for key, value in message.items()}


def _earlier_tokens(model: "Model", request: Conversation, messages: list[Message]) -> tuple[int, list[int]] | None:
    """The index of the assistant's last turn whose tokens are given, and those tokens."""
    whole_messages = messages[:-1] if request.continue_final_message else messages
    turns = [index for index, message in enumerate(whole_messages) if message["role"] == "assistant"]
    if prefix := request.required_prefix_token_ids:
        if not turns:
            raise bad_request("required_prefix_token_ids", "messages has no turn of the assistant's for these to end")
        check_ids(model, "required_prefix_token_ids", prefix)
        return turns[-1], prefix
    for turn in reversed(turns):
        given = {key: messages[turn].get(key) for key in ("prompt_token_ids", "generation_token_ids")}
        if any(given.values()):
            prefix = []
            for key, ids in given.items():
                if not isinstance(ids, list):
                    raise bad_request(f"messages[{turn}].{key}", "expected a list of token IDs")
                check_ids(model, f"messages[{turn}].{key}", ids)
                prefix += ids
            return turn, prefix
    return None
