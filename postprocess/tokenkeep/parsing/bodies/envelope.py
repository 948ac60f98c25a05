"""One JSON object that holds both the name and the arguments."""

import re

from ...declarations import Calls, Envelope
from ..call import Call
from ..scanner import Reading
from .json import encodable, load, read_object, read_value, send_whole

_COMMAS = re.compile(rb"[\s,]*")
_USUAL = Envelope()


def envelope_of(calls: Calls) -> Envelope:
    """The format's own envelope or, if it has none, the usual one that models write by mistake."""
    return calls.body if isinstance(calls.body, Envelope) else _USUAL


def argument_keys(envelope: Envelope) -> tuple[str, ...]:
    return envelope.key, "arguments", "parameters"


def read(call: Call, body: Envelope, tail: tuple[bytes, ...]) -> Reading[bool]:
    return read_envelope(call, body)


def read_envelope(call: Call, envelope: Envelope, *, offered_only: bool = False) -> Reading[bool]:
    """An object with the name and the arguments, in either order."""
    scanner, arguments = call.scanner, argument_keys(envelope)
    if not (yield from scanner.expect(b"{")):
        return False
    early: str | None = None  # arguments that came before the name
    sent = skipped = False
    while True:
        after_member = scanner.position
        yield from scanner.skip(_COMMAS)
        if (yield from scanner.take(b"}")):
            if call.name is not None and not sent:
                call.valid = not skipped  # the arguments may be under a key that we do not know
                call.add("{}")
            return True
        key = yield from _string(call)
        if key is None or not (yield from scanner.expect(b":")):
            # A missing brace takes nothing away from arguments that are complete.
            if sent and not (yield from scanner.at_end()):
                scanner.position = after_member
            return sent
        skipped |= key not in (envelope.name_key, envelope.id_key, "id", "type", *arguments)
        yield from scanner.skip()
        start = scanner.position
        if key == envelope.name_key and call.name is None:
            name = yield from _string(call)
            if not name or (offered_only and name not in call.schemas):
                return False
            call.open(name)
            if early is not None:
                send_whole(call, early)
                sent = True
        elif key in arguments and call.name is not None and not sent:
            sent = yield from read_object(call, (b",", b"}"))
            if not sent:
                return False
        elif offered_only and call.name is None and key not in (*arguments, envelope.id_key, "type"):
            return False  # an ordinary JSON answer, which should not have to wait
        elif not (yield from read_value(call, (b",", b"}"), stream=False)):
            return sent and scanner.exhausted
        elif key in arguments and early is None:
            early = scanner.text_since(start)


def _string(call: Call) -> Reading[str | None]:
    start = call.scanner.position
    if not (yield from call.scanner.peek(b'"')) or not (yield from read_value(call, (), stream=False)):
        return None
    value = load(call.scanner.text_since(start))
    return encodable(value) if isinstance(value, str) else None
