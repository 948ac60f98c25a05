"""`system` and the blocks of `messages`, read as chat's messages."""

import json
from collections.abc import Iterator

from ...core import limits
from ...core.messages import TOKEN_KEYS, Message
from ...errors import bad_request
from ...model.images import Image
from ..decoding import is_deeper
from ..image_parts import messages_image
from ..shapes import Fields, object_in, objects_in, string_in

INVALID_JSON = "INVALID_JSON"
"""A call's `input` is always an object, so arguments that are not one stand under this key, as text."""

_BILLING = "x-anthropic-billing-header:"
_INPUT_DEPTH = limits.JSON_DEPTH - 5  # it lies within the body, its messages, one of those, its content and a block


class History:
    def __init__(self, fields: Fields) -> None:
        self.messages: list[Message] = []
        self.origins: dict[str, str] = {}
        # Claude Code's bookkeeping changes from one request to the next, and no two prompts would share a prefix.
        system = [text for text in _texts(fields, "system", "") if not text.startswith(_BILLING) or "\n" in text]
        if any(system):
            self._append({"role": "system", "content": "\n".join(system)}, "system")
        if not fields.get("messages"):
            raise bad_request("messages", "at least one message is needed")
        for message, where in objects_in(fields, "messages"):
            self._add(message, where)

    @property
    def ends_in_prefill(self) -> bool:
        return bool(self.messages[-1]["role"] == "assistant")

    def _add(self, message: Fields, where: str) -> None:
        role = message.get("role")
        if role not in ("user", "assistant", "system"):
            raise bad_request(f"{where}.role", "expected one of user, assistant, system")
        if "content" not in message:
            raise bad_request(f"{where}.content", "this field is required")
        for key in "clear_at", "output_config":
            if message.get(key, "never") != "never":
                raise bad_request(f"{where}.{key}", "this is not supported")
        if role == "assistant":
            self._add_assistant(message, where)
        elif role == "user":
            self._add_user(message, where)
        else:
            self._append({"role": "system", "content": "\n".join(_texts(message, "content", where))}, where)

    def _add_user(self, message: Fields, where: str) -> None:
        """Results come first, wherever they stand, since a template wants them right after their calls."""
        pieces, has_results = [], False
        for block, path in _blocks(message, "content", where):
            if block.get("type") == "tool_result":
                self._append(_result(block, path), path)
                has_results = True
            else:
                pieces.append(_piece(block, path))
        if pieces or not has_results:
            self._append({"role": "user", "content": _content(pieces)}, where)

    def _add_assistant(self, message: Fields, where: str) -> None:
        """Neighbours are one turn, as at Anthropic: a prefill and the reply that continued it, say."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}, where)
        turn = self.messages[-1]
        for block, path in _blocks(message, "content", where):
            if block.get("type") == "thinking":
                turn["reasoning_content"] += string_in(block, "thinking", path)
            elif block.get("type") == "tool_use":
                turn["tool_calls"].append(_call(block, path))
            elif block.get("type") != "redacted_thinking":  # only the provider that wrote it can read it
                turn["content"] += _text(block, path)
        turn |= {key: message[key] for key in TOKEN_KEYS if key in message}

    def _append(self, message: Message, where: str) -> None:
        self.origins[f"messages[{len(self.messages)}]"] = where
        self.messages.append(message)


def flatten_inputs(body: Fields) -> None:
    """A model can nest its arguments to any depth, and they must come back. Chat has them as text, and so can we."""
    for message, where in objects_in(body, "messages"):
        for block in message["content"] if isinstance(message.get("content"), list) else ():
            is_call = isinstance(block, dict) and block.get("type") == "tool_use"
            if is_call and isinstance(block.get("input"), dict) and is_deeper(block["input"], _INPUT_DEPTH):
                try:
                    block["input"] = {INVALID_JSON: json.dumps(block["input"], ensure_ascii=False)}
                except RecursionError:
                    raise bad_request(where, "a call's input is nested too deep") from None


def _call(block: Fields, where: str) -> Fields:
    object_in(block, "input", where)
    given = block.get("input", {})  # with its nulls, which are arguments like any other
    is_wrapped = list(given) == [INVALID_JSON] and isinstance(given[INVALID_JSON], str)
    arguments = given[INVALID_JSON] if is_wrapped else json.dumps(given, ensure_ascii=False)
    function = {"name": string_in(block, "name", where), "arguments": arguments}
    return {"id": string_in(block, "id", where), "type": "function", "function": function}


def _result(block: Fields, where: str) -> Message:
    pieces = [_piece(*each) for each in _blocks(block, "content", where)]
    text = "\n".join(piece for piece in pieces if isinstance(piece, str))
    # No template has a place for the flag.
    if (block.get("is_error") or block.get("status") == "failed") and "error" not in text[:20].lower():
        pieces[:1] = [f"Error: {pieces[0]}"] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces[:1]]
    return {"role": "tool", "tool_call_id": string_in(block, "tool_use_id", where), "content": _content(pieces)}


def _piece(block: Fields, where: str) -> str | Image:
    return messages_image(block, where) if block.get("type") == "image" else _text(block, where)


def _content(pieces: list[str | Image]) -> str | list[Fields | Image]:
    """A line break stands between two texts, and nothing beside an image."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    parts: list[Fields | Image] = []
    for piece in pieces:
        follows_text = bool(parts) and isinstance(parts[-1], dict)
        if isinstance(piece, Image):
            parts.append(piece)
        else:
            parts.append({"type": "text", "text": f"\n{piece}" if follows_text else piece})
    return parts


def _blocks(holder: Fields, name: str, where: str) -> Iterator[tuple[Fields, str]]:
    if isinstance(text := holder.get(name), str):
        return iter([({"type": "text", "text": text}, where)])
    return objects_in(holder, name, where)


def _texts(holder: Fields, name: str, where: str) -> list[str]:
    return [_text(block, path) for block, path in _blocks(holder, name, where)]


def _text(block: Fields, where: str) -> str:
    if block.get("type") != "text":
        raise bad_request(where, f"blocks of type {block.get('type')!r:.40} are not supported here")
    return string_in(block, "text", where)
