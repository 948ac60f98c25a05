"""The checks of `conformance/roundtrip.py`, in this process. The turns are that file's, and not detection's own."""

import json
from contextlib import suppress
from functools import partial

from support.plans import chat_plan
from tokenkeep import Completion, Step
from tokenkeep_frontend.api.tokenizer import read_for_tokenizing, tokenize
from tokenkeep_frontend.errors import ApiError


def faults(roundtrip, model, tokenizer, turn):
    """Each is `refused`, or says what is silently wrong."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    prompt, output = encode(turn.prompt), encode(turn.output)
    try:
        plan = chat_plan(model, **turn.request | {"messages": [roundtrip.QUESTION]})
    except ApiError:
        return ["refused"]
    if "unknown_format" in [warning.code for warning in plan.warnings]:
        return ["refused"]

    read = Completion.of([plan.keeper(0).feed(Step(output, finish="stop"))])
    sent = [call["function"] for call in turn.request["messages"][1].get("tool_calls", [])]
    calls = [(call.name, call.arguments) for call in read.calls]
    with suppress(ValueError):
        calls = [(name, json.loads(arguments)) for name, arguments in calls]
    extended = prompt + output + encode(roundtrip.atoms(turn.output)[-1] + turn.following)[1:]

    def text_for(**fields):
        try:
            return tokenizer.decode(tokenize(model, read_for_tokenizing(turn.request | fields))["tokens"])
        except ApiError as error:
            return error.message

    pairs = {
        "calls": (calls, [(each["name"], json.loads(each["arguments"])) for each in sent]),
        "reasoning": (read.reasoning.strip(), roundtrip.THOUGHT if roundtrip.THOUGHT in turn.output else ""),
        "content": (read.content.strip(), roundtrip.TEXT if roundtrip.TEXT in turn.output else ""),
        "prompt": (text_for(messages=[roundtrip.QUESTION]), tokenizer.decode(prompt)),
        "history": (text_for(), tokenizer.decode(encode(turn.history))),
        "next turn": (text_for(required_prefix_token_ids=prompt + output), tokenizer.decode(extended)),
    }
    return [f"{what}: {got!r} for {wanted!r}" for what, (got, wanted) in pairs.items() if got != wanted]
