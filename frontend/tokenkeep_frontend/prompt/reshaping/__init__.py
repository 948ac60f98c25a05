"""Fitting a conversation to what its template can show. Each step leaves alone what the template shows as it is."""

from tokenkeep.formats import Format

from ...core.conversation import Conversation
from ...core.messages import Assistant, Message
from ..escaping import Escaper
from .calls import fit_calls, with_shallow_arguments
from .interruptions import results_at_once
from .linking import link
from .markup import read_markup
from .needs import Needs
from .roles import arrange


def reshape(given: Conversation, needs: Needs, format: Format, escaper: Escaper, *, defensive: bool) -> list[Message]:
    """The messages, fitted to the template. `defensive` is for a second try, after the template has failed."""
    messages = results_at_once(given.messages) if needs.wants_results_at_once else given.messages
    history = link(messages, needs, format)
    for index, message in enumerate(history):
        if isinstance(message, Assistant):
            turn = with_shallow_arguments(message) if defensive else message
            goes_on = given.continue_final_message and index == len(history) - 1
            history[index] = read_markup(turn, needs, format, escaper.answer, continued=goes_on, defensive=defensive)
    # Escape now, because the later steps turn results into user text and write markers of their own.
    history = escaper.messages(history, parses_arguments=needs.shows_calls and needs.spelling.takes_objects)
    history = fit_calls(history, needs, format)
    return arrange(history, needs, with_tools=bool(given.tools), defensive=defensive)
