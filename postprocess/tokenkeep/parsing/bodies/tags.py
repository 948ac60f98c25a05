"""Call bodies that wrap each argument in tags. They are passed on as a JSON object."""

from json.encoder import encode_basestring

from ...declarations import Tags, literals
from ...marks import Rest
from ..call import Call, damaged
from ..garbled import WORD, is_word
from ..scanner import Reading
from .json import INVALID, load, read_object, read_value
from .keys import Key, Keys, tools_joined_to_key
from .literals import Literals
from .printed import python_to_json
from .schema import ANY, Types, may_be_typed, to_json, types_of
from .value_end import Closer, ValueEnd, take_garbled_tail


def read(call: Call, tags: Tags, tail: tuple[bytes, ...]) -> Reading[bool]:
    """Returns whether the arguments reached their proper end. If not, the object is left open."""
    scanner = call.scanner
    keys = Keys(scanner, tags, call.schema)
    yield from scanner.skip()
    if tags.around_json and (yield from scanner.take(tags.around_json[0].encode())):
        whole = yield from read_object(call, ())
        if whole:
            yield from scanner.expect(tags.around_json[1].encode())
        return whole
    if (yield from scanner.look(_is_json(call, keys))) and call.repair("its arguments are JSON"):
        return (yield from read_object(call, ()))
    call.add("{")
    comma = ""
    while not (yield from scanner.peek(*tail)):
        start = scanner.position
        if (key := (yield from _key(call, tags, keys))) is None:
            scanner.position = start
            if (yield from _ends_without_tail(call, tags, keys, tail)):
                break
            return False
        keys.awaited.discard(key.name)
        call.add(f"{comma}{encode_basestring(key.name)}: ")
        comma = ", "
        if not (yield from _value(call, tags, key, ValueEnd(call, tags, keys, key.name))):
            return False
        yield from scanner.skip()
    call.add("}")
    return True


def _is_json(call: Call, keys: Keys) -> Reading[bool]:
    """Whether the arguments are JSON: an empty object, or one that begins with a declared key, perhaps in a wrapper."""
    scanner = call.scanner
    if call.name not in call.schemas or not (yield from scanner.take(b"{")):
        return False
    yield from scanner.skip()
    if not (yield from scanner.take(b'"', b"'")):
        return bool((yield from scanner.peek(b"}")))
    key = yield from scanner.ahead(WORD)
    scanner.position += len(key)
    if key.decode() not in keys.awaited and (yield from scanner.expect(b'"', b":", b"{", b'"')):
        key = yield from scanner.ahead(WORD)
    return key.decode() in keys.awaited


def _key(call: Call, tags: Tags, keys: Keys) -> Reading[Key | None]:
    scanner = call.scanner
    start = scanner.position
    if (yield from scanner.peek(*call.ends)):
        return (yield from _key_after_calls_opener(call, keys))
    key = yield from keys.read(call.ends)
    if key and (key.name in keys.awaited or is_word(key.name)):
        return key
    after_key, scanner.position = scanner.position, start
    if garbled := (yield from keys.read_garbled()):
        return garbled if call.repair(f"a tag before the value of {garbled.name!r} is missing or garbled") else None
    scanner.position = after_key
    # With the tag's end missing, a key runs on into its value.
    return None if key and key.name.startswith(tuple(keys.awaited)) else key


def _key_after_calls_opener(call: Call, keys: Keys) -> Reading[Key | None]:
    """Read a key that the model opened with a call's opener by mistake, as in `<tool_call>path</arg_key>`."""
    opener = yield from call.scanner.take(*call.edges.openers)
    key = (yield from keys.read_after_opener(call.ends)) if opener else None
    if not key:
        return None
    if not keys.tags_after:
        is_key = key.name in keys.awaited and key.name not in call.schemas
    else:  # the tag after it shows that it is a key, unless it is the next call's name joined to a key
        is_key = key.name in keys.awaited or (is_word(key.name) and not tools_joined_to_key(key.name, call.schemas))
    return key if is_key and call.repair(f"{opener.decode()} stands before the key {key.name!r}") else None


def _opens_another_call(call: Call, tags: Tags, keys: Keys) -> Reading[bool]:
    """Whether the opener here begins a new call. It does not if one of this call's keys may follow it."""
    scanner = call.scanner
    yield from scanner.take(*call.edges.openers)
    yield from scanner.skip()
    if (yield from scanner.peek(*literals(tags.before_key))):
        return False
    word = (yield from scanner.ahead(WORD)).decode()
    scanner.position += len(word)
    if scanner.exhausted and not scanner.at_eos:
        return not any(key.startswith(word) for key in keys.awaited)
    return word in call.schemas or word not in keys.awaited


def _ends_without_tail(call: Call, tags: Tags, keys: Keys, tail: tuple[bytes, ...]) -> Reading[bool]:
    """Whether the arguments are complete without their tail. A cut by the token limit may have lost an argument."""
    scanner, edges = call.scanner, call.edges
    if scanner.stopped_on(tail[0]) or (len(tail) == 1 and scanner.at_eos):
        return True
    if (yield from scanner.peek(*edges.openers)):
        is_over = yield from scanner.look(_opens_another_call(call, tags, keys))
    else:
        is_over = bool((yield from scanner.peek(*edges.closers))) or (yield from scanner.look(take_garbled_tail(call)))
    return is_over and call.repair(damaged(tail[0]))


def _value(call: Call, tags: Tags, key: Key, value_end: ValueEnd) -> Reading[bool]:
    """A value is held only while it may be something other than a string. From then on it streams."""
    scanner, pad = call.scanner, tags.pad.encode()
    # Without the closer, the white space from both of its sides stands at the end of the value.
    framing = pad + "".join(filter(str.isspace, tags.after_value)).encode()
    if pad:
        yield from scanner.take(pad)
    if tags.json_values:
        return (yield from _json_value(call, tags))
    if tags.around_text and (yield from scanner.take(tags.around_text[0].encode())):
        return (yield from _enclosed_text(call, tags))
    start = sent = scanner.position
    quoted = False
    closer = None
    while closer is None:
        marker = scanner.find(value_end.markers)
        reached = scanner.position
        is_cut = marker == b"" or marker in call.edges.fences
        end = reached if is_cut else _trim(scanner.data, start, reached, framing)
        if not quoted and not may_be_typed(scanner.data, start, end, key.types):
            quoted = True
            call.add('"', sent)
        if quoted:
            text, sent = call.decode(sent, end, last=False)
            call.add(encode_basestring(text)[1:-1], sent)
        if is_cut:
            break
        if marker is None:
            if quoted and not framing.strip(b"\n"):
                call.rest(Rest("string", value_end.markers.waking, len(framing)))
            yield
        else:
            closer = yield from value_end.read(marker)
    if closer in (Closer.INTACT, Closer.GARBLED):
        end = _trim(scanner.data, start, reached, pad)
    in_doubt = value_end.in_doubt
    if closer is Closer.MISSING:
        in_doubt |= value_end.has_part_of_closer(scanner.data[start:end])
    text, _ = call.decode(sent, end, last=True)
    if closer is None or not _accepts(call, tags, key, closer, in_doubt=in_doubt, empty=end == start):
        call.add(encode_basestring(text)[1:-1] if quoted else _unfinished(text, key.types))
        return False
    call.add(encode_basestring(text)[1:] if quoted else _typed(call, tags, key, text))
    return True


def _json_value(call: Call, tags: Tags) -> Reading[bool]:
    scanner, closers = call.scanner, literals(tags.after_value)
    yield from scanner.skip()
    start = scanner.position
    stream = bool((yield from scanner.peek(b"{", b"[", b'"')))
    if not (yield from read_value(call, closers[:1], stream=stream)):
        return False
    text = scanner.text_since(start)
    call.add("" if stream else text.strip())
    return load(text) is not INVALID and (yield from scanner.expect(*closers))


def _enclosed_text(call: Call, tags: Tags) -> Reading[bool]:
    """Read a string such as CDATA. It ends only where its own closer is followed by the value's closer."""
    text, closer = Literals(call), (tags.around_text[1] + tags.pad + "".join(tags.after_value).rstrip()).encode()
    call.add('"')
    if not (yield from text.text_until(closer, send=text.send_text)):
        return False
    call.scanner.position += len(closer)
    call.add('"')
    return True


def _trim(data: bytearray, start: int, end: int, framing: bytes) -> int:
    """Where a value ends once its trailing white space, which is all or the start of `framing`, is removed."""
    while not data.endswith(framing, start, end):
        framing = framing[:-1]
    return end - len(framing)


def _accepts(call: Call, tags: Tags, key: Key, closer: Closer, *, in_doubt: bool, empty: bool) -> bool:
    if closer is Closer.INTACT:
        return True
    slip = f"{damaged(literals(tags.after_value)[0])} after the value of {key.name!r}"
    if in_doubt or (empty and closer is Closer.MISSING):  # an empty value would be made up
        call.refuse(f"{slip}, and it is not clear what that value is")
        return False
    return call.repair(slip)


def _typed(call: Call, tags: Tags, key: Key, text: str) -> str:
    spelled = to_json(text, key.types)
    if not spelled.startswith('"'):
        return spelled
    wanted = types_of(call.schema, key.name)
    kind = {"[": "array", "{": "object"}.get(text.lstrip()[:1])
    if kind in wanted and tags.python_values:
        return python_to_json(text) or spelled
    if kind not in wanted or "string" in wanted or wanted == ANY:
        return spelled
    literal = python_to_json(text)
    return literal if literal and call.repair(f"the value of {key.name!r} is a Python literal") else spelled


def _unfinished(text: str, types: Types) -> str:
    """As much as there is of a value that may have been typed. The arguments around it must stay unterminated."""
    return encode_basestring(text)[:-1] if text.rstrip().endswith("}") or (text and "string" in types) else text
