"""A recording of any route, as the chat stream that shows the most of it."""

from dataclasses import replace
from functools import partial

import msgspec

from tokenkeep.recording import Recording

from ..api.chat.reply import ChatReply
from ..api.conventions import OPENAI
from ..api.fields import View
from ..engines.recorded import RecordedEngine, recorded_failure
from ..errors import or_fail
from ..files import parse_saved
from ..recordings.replay import play, recorded_plan
from .received import Received, look_up
from .replies import read_reply


def read_recording(recording: Recording, source: str) -> Received:
    received = read_reply(parse_saved(_as_chat_stream(recording), source), source)
    for index, choice in received.choices.items():
        choice.prompt_ids = recording.prompts[index // recording.n]
    options = recording.options
    received.parses_reasoning = bool(options.reasoning_parser) and options.separate_reasoning
    received.parses_calls = bool(options.tool_call_parser and options.tools)
    look_up(received, recording.vocabulary.pieces)
    return received


def _as_chat_stream(recording: Recording) -> str:
    if not recording.prompts:
        return OPENAI.error_body(recorded_failure(recording)).decode()
    _, plan = recorded_plan(recording, recording.request.body)
    plan = replace(plan, ask=msgspec.structs.replace(plan.ask, stream=True))
    with or_fail(kind=ValueError):  # the recording may need a parser that is not installed
        plan.keeper(0)
    view = View(token_ids=True, prompt_ids=True, usage_at_end=True)
    return play(plan, RecordedEngine(recording), partial(ChatReply, view=view), OPENAI)[0].decode()
