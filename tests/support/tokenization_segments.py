"""A tokenizer that is remote code and makes its own prompts, with the habits and the tags of Kimi K3's."""

import json

from .tokenization_tiktoken import TiktokenTokenizer


class Marker(str):
    pass


def opening(tag, **attributes):
    # Each piece is encoded alone, so `="` and a value never share a token.
    pieces = [piece for name, value in attributes.items() for piece in (f" {name}", '="', str(value), '"')]
    return [Marker("<|open|>"), tag, *pieces, Marker("<|sep|>")]


def element(tag, inner, **attributes):
    return [*opening(tag, **attributes), *inner, Marker("<|close|>"), tag, Marker("<|sep|>")]


def message(inner, **attributes):
    return [*element("message", inner, **attributes), Marker("<|end_of_msg|>")]


def argument(key, value):
    kinds = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return element("argument", [text], key=key, type=kinds.get(type(value), "number"))


def assistant(turn, thinking):
    pieces = element("think", [turn.get("reasoning_content", "")]) if thinking else []
    pieces += element("response", [turn.get("content") or ""])
    calls = []
    for index, call in enumerate(turn.get("tool_calls", ()), start=1):
        arguments = [piece for pair in call["function"]["arguments"].items() for piece in argument(*pair)]
        calls += element("call", arguments, tool=call["function"]["name"], index=index)
    return message(pieces + (element("tools", calls) if calls else []), role="assistant")


class SegmentsTokenizer(TiktokenTokenizer):
    def apply_chat_template(
        self, conversation, tools=None, tokenize=False, add_generation_prompt=True, thinking=True, **kwargs
    ):
        pieces = message([json.dumps(tools)], role="system", type="tool-declare") if tools else []
        if thinking:
            effort = kwargs.get("thinking_effort", "max")
            assert effort in ("low", "high", "max"), f"there is no effort {effort}"
            pieces += message([effort], role="system", type="thinking-effort")
        calls = iter(())
        for turn in conversation:
            if turn["role"] == "assistant":
                pieces += assistant(turn, thinking)
                calls = enumerate(turn.get("tool_calls", ()), start=1)
            elif turn["role"] == "tool":
                index, call = next(calls)
                pieces += message([turn["content"]], role="tool", tool=call["function"]["name"], index=index)
            elif turn["role"] in ("system", "user"):  # any other is passed over
                pieces += message([turn["content"]], role=turn["role"])
        if add_generation_prompt:
            pieces += [*opening("message", role="assistant"), *opening("think" if thinking else "response")]
        if not tokenize:
            return "".join(pieces)
        return [token for piece in pieces for token in self._encode_piece(piece)]

    def _encode_piece(self, piece):
        if isinstance(piece, Marker) or self.init_kwargs.get("reads_markers_in_text"):
            return self.encode(piece)
        return self.model.encode_ordinary(piece)
