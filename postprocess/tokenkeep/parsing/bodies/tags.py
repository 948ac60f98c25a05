"""Call bodies that wrap each argument in tags. They are passed on as a JSON object."""

from json.encoder import encode_basestring

from ...formats import Tags, literals
from ..call import Call
from ..scanner import Reading
from .schema import ANY, STRING, Types, may_be_typed, to_json, types_of


def read(call: Call, tags: Tags, tail: tuple[bytes, ...]) -> Reading[bool]:
    """Returns whether the arguments reached their proper end. If not, the object is left open."""
    scanner = call.scanner
    before_key, before_value = literals(tags.before_key), literals(tags.before_value)
    call.add("{")
    comma = ""
    while True:
        yield from scanner.skip()
        if (yield from scanner.peek(*tail)) or _ends_without_tail(call, tail):
            call.add("}")
            return True
        if not (yield from scanner.expect(*before_key)):
            return False
        start = scanner.position
        if (yield from scanner.until(before_value[0], *call.closers)) != before_value[0]:
            return False
        key, types = _key_and_types(call, tags, scanner.text_since(start))
        if not (yield from scanner.expect(*before_value)):
            return False
        call.add(f"{comma}{encode_basestring(key)}: ")
        comma = ", "
        if not (yield from _value(call, tags, types)):
            return False


def _ends_without_tail(call: Call, tail: tuple[bytes, ...]) -> bool:
    """Between arguments only the ending shows that no other was coming: the token limit does not."""
    scanner = call.scanner
    return scanner.stopped_on(tail[0]) or (len(tail) == 1 and scanner.exhausted and scanner.ending == "eos")


def _key_and_types(call: Call, tags: Tags, text: str) -> tuple[str, Types]:
    if tags.string_flag and tags.string_flag in text:
        key, _, is_string = text.partition(tags.string_flag)
        return key, STRING if is_string == "true" else ANY
    key = text.strip()
    return key, types_of(call.schemas.get(call.name or ""), key)


def _value(call: Call, tags: Tags, types: Types) -> Reading[bool]:
    """A value is held only while it may be something other than a string. From then on it streams."""
    scanner, pad, closer = call.scanner, tags.pad.encode(), literals(tags.after_value)[0]
    markers = scanner.markers(closer, *call.fences)
    if pad:
        yield from scanner.take(pad)
    sent = scanner.position
    quoted = False
    while True:
        marker = scanner.find(markers)
        end = scanner.position
        if pad and marker in (None, closer) and scanner.data.endswith(pad, sent, end):
            end -= len(pad)
        if not quoted and not may_be_typed(scanner.data, sent, end, types):
            quoted = True
            call.add('"', sent)
        if marker is not None:
            break
        if quoted:
            text, sent = call.decode(sent, end, last=False)
            call.add(encode_basestring(text)[1:-1], sent)
        yield
    text, _ = call.decode(sent, end, last=True)
    if marker != closer:
        call.add(encode_basestring(text)[1:-1] if quoted else _unfinished(text, types))
        return False
    scanner.position += len(closer)
    call.add(encode_basestring(text)[1:] if quoted else to_json(text, types))
    return True


def _unfinished(text: str, types: Types) -> str:
    """As much as there is of a value that may have been typed. The arguments around it must stay unterminated."""
    return encode_basestring(text)[:-1] if text.rstrip().endswith("}") or (text and "string" in types) else text
