"""The steps from a client's messages to a template's. Each leaves alone what the template shows as it is."""

from tokenkeep.formats import Format

from ..messages import Message
from .calls import fit_calls
from .linking import link
from .markup import read_markup
from .needs import Needs
from .roles import arrange


def reshape(
    messages: list[Message], needs: Needs, format: Format, *, with_tools: bool, continued: bool, wary: bool
) -> list[Message]:
    """The result may hold veils. `continued` says that the model is to go on with the final message."""
    history = list(messages)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            is_final = index == len(messages) - 1
            history[index] = read_markup(message, needs, format, continued=continued and is_final, wary=wary)
    history = link(history, needs, format)
    history = fit_calls(history, needs, format)
    history = arrange(history, needs, with_tools=with_tools, wary=wary)
    return [needs.spelling.of(message) for message in history]
