"""The checks of `conformance/roundtrip.py`, in this process. The turns are that file's, and not detection's own."""

import json
from contextlib import suppress
from functools import partial

from support.frontend import ApiError
from support.processes import warnings_in


def faults(roundtrip, model, tokenizer, turn):
    """Each is `refused`, or says what is silently wrong."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    prompt, output = encode(turn.prompt), encode(turn.output)
    try:
        choice = model.choice(output, **turn.request | {"messages": [roundtrip.QUESTION]})
    except ApiError:
        return ["refused"]
    if "unknown_format" in warnings_in(choice):
        return ["refused"]

    read = choice["message"]
    sent = [call["function"] for call in turn.request["messages"][1].get("tool_calls", [])]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in read.get("tool_calls") or []]
    with suppress(ValueError):
        calls = [(name, json.loads(arguments)) for name, arguments in calls]
    extended = prompt + output + encode(roundtrip.atoms(turn.output)[-1] + turn.following)[1:]

    def text_for(**fields):
        try:
            return tokenizer.decode(model.tokenize(**turn.request | fields)["tokens"])
        except ApiError as error:
            return error.message

    pairs = {
        "calls": (calls, [(each["name"], json.loads(each["arguments"])) for each in sent]),
        "reasoning": (
            (read.get("reasoning") or "").strip(),
            roundtrip.THOUGHT if roundtrip.THOUGHT in turn.output else "",
        ),
        "content": ((read["content"] or "").strip(), roundtrip.TEXT if roundtrip.TEXT in turn.output else ""),
        "prompt": (text_for(messages=[roundtrip.QUESTION]), tokenizer.decode(prompt)),
        "history": (text_for(), tokenizer.decode(encode(turn.history))),
        "next turn": (text_for(required_prefix_token_ids=prompt + output), tokenizer.decode(extended)),
    }
    return [f"{what}: {got!r} for {wanted!r}" for what, (got, wanted) in pairs.items() if got != wanted]
