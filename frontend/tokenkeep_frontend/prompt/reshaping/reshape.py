"""The steps from a client's messages to a template's. Each leaves alone what the template shows as it is."""

from tokenkeep.formats import Format

from ...core.messages import Message
from ..escaping import Escaper
from .calls import fit_calls
from .linking import link
from .markup import read_markup
from .needs import Needs
from .roles import arrange


def reshape(
    messages: list[Message],
    needs: Needs,
    format: Format,
    escaper: Escaper,
    *,
    with_tools: bool,
    continued: bool,
    wary: bool,
) -> list[Message]:
    """The result may hold veils, seams and joints. If `continued`, the model is to go on with the final message."""
    history = link(messages, needs, format)
    for index, message in enumerate(history):
        if message["role"] == "assistant":
            goes_on = continued and index == len(history) - 1
            history[index] = read_markup(message, needs, format, escaper.answer, continued=goes_on, wary=wary)
    # The later steps make user text of a result, and write markers of their own.
    history = escaper.messages(history, parses_arguments=needs.shows_calls and needs.spelling.takes_objects)
    history = fit_calls(history, needs, format)
    history = arrange(history, needs, with_tools=with_tools, wary=wary)
    return [needs.spelling.of(message) for message in history]
