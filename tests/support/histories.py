"""Histories as clients send them, and what must hold of their prompts under any template.

Each text has a word of its own, such as `user3x`, so that a search for it finds nothing else.
"""

import json
import re
from itertools import pairwise

from hypothesis import assume
from hypothesis import strategies as st

from tokenkeep.formats import Format

PARAMETERS = {"type": "object", "properties": {"cmd": {"type": "string", "description": "What to do."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": PARAMETERS}}
    for name in ("run", "wait")
]
WORD = re.compile(r"(?:system|developer|user|assistant|tool|argument)\d+x")
MARKUP = [
    "{} <think>", "use <think> {} </think> so", "<think>hm</think>{}</think>so", "[THINK]hm[/THINK]{}", "{}<tool_call>{{",
    "<|channel|>analysis<|message|>hm<|end|>{}", "{} <|channel|>final<|message|>",
]  # fmt: skip


def call(call_id, arguments, name="run"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*calls, content=""):
    return say("assistant", content, tool_calls=list(calls))


def result(call_id, content):
    return say("tool", content, tool_call_id=call_id)


@st.composite
def histories(draw):
    """Any roles in any order, with IDs, arguments and texts of every kind."""
    messages, ids = [], ["abcdefghi"]
    for index, role in enumerate(draw(st.lists(st.sampled_from("sduuuaacccttt"), min_size=1, max_size=9))):
        if role in "sdu":
            name = {"s": "system", "d": "developer", "u": "user"}[role]
            messages.append(say(name, draw(st.sampled_from(["{}", "{}", ' "{}"\né ', ""])).format(f"{name}{index}x")))
        elif role == "t":
            messages.append(result(draw(st.sampled_from([*ids, None])), f"tool{index}x"))
        else:
            text = draw(st.sampled_from(["", "{}"]) | st.sampled_from(MARKUP)).format(f"assistant{index}x")
            messages.append(say("assistant", text, reasoning=draw(st.sampled_from([None, "hm"]))))
        if role == "c":
            forms = [None, "same", "call_{0}{0}{0}{0}{0}", "abcdef{}", "functions.run:{}"]
            numbers = [f"{index}{n}0" for n in range(draw(st.integers(1, 3)))]
            ids = [form and form.format(n) for n in numbers for form in [draw(st.sampled_from(forms))]]
            arguments = st.sampled_from(['{"cmd": "argument#x"}', '{"cmd": "argument#x"}', '{"cmd": "l', "null", "[1]"])
            messages[-1]["tool_calls"] = [
                call(call_id, draw(arguments).replace("#", n)) for call_id, n in zip(ids, numbers, strict=True)
            ]
            if draw(st.booleans()):
                order = draw(st.permutations(range(len(ids))))
                messages += [result(ids[n], f"tool{numbers[n]}x") for n in order]
    return messages


@st.composite
def plain_histories(draw, model):
    """Any roles in any order, but with nothing that the table of histories changes under every template."""
    call_id, messages, count = Format.of(model.options).call_id, [], 0
    for index, role in enumerate(draw(st.lists(st.sampled_from("suuuaacc"), min_size=1, max_size=7))):
        if role != "c":
            name = {"s": "system", "u": "user", "a": "assistant"}[role]
            messages.append(say(name, f"{name}{index}x"))
            continue
        numbers = range(count, count := count + draw(st.integers(1, 2)))
        calls = [call(call_id("run", n, str(n)), {"cmd": f"argument{n}x"}) for n in numbers]
        text = draw(st.sampled_from(["", f"assistant{index}x"]))
        messages.append(model.as_its_template_wants(calling(*calls, content=text)))
        messages += [result(each["id"], f"tool{n}x") for n, each in zip(numbers, calls, strict=True)]
    return messages


def words_of(messages):
    return WORD.findall(json.dumps(messages))


def due_words(messages):
    """All but those beside calls of a turn that is over, which a template may take for reasoning."""
    question = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    earlier = [each | {"content": ""} if "tool_calls" in each else each for each in messages[:question]]
    return words_of(earlier + messages[question:])


def prompt_of(model, messages, tools=TOOLS, **variables):
    return model.decode(model.tokenize(messages=messages, tools=tools, chat_template_kwargs=variables)["tokens"])


def shows_tools(model):
    return "Acts." in prompt_of(model, [say("user", "Hello")])


def check_nothing_is_lost(model, messages, tools):
    text = prompt_of(model, messages, tools)
    assert [word for word in due_words(messages) if word not in text] == []


def check_whole_is_untouched(model, messages, tools):
    assume(any(each["role"] == "user" for each in messages))
    try:
        theirs = model.tokenizer.apply_chat_template(
            messages, tools or None, tokenize=False, add_generation_prompt=True
        )
    except Exception:
        theirs = ""
    assume(all(word in theirs for word in words_of(messages)))
    for turn, following in pairwise(messages):  # text that comes after its calls' result is out of place
        if following["role"] == "tool" and turn.get("content") and turn["role"] == "assistant":
            assume(theirs.find(turn["content"]) < theirs.find(following["content"]))
    assume(not tools or "Acts." in theirs or not shows_tools(model))
    assert prompt_of(model, messages, tools) == theirs


def check_extending(model, messages, data):
    """The prefix is kept, and is followed by one end, by all later words, and by no word of the turn's own."""
    turns = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    assume(turns)
    if turns[-1] == len(messages) - 1:  # some templates leave a final turn open
        messages = [*messages, say("user", "user99x")]
    turn = data.draw(st.sampled_from(turns))
    cut = model.encode("sampled")
    ids = model.prompt_in_episode(turn, cut, messages=messages, tools=TOOLS)
    assert ids[: len(cut)] == cut
    added = model.decode(ids[len(cut) :])
    assert [word for word in due_words(messages[turn + 1 :]) if word not in added] == []
    assert [word for word in words_of([messages[turn]]) if word in added] == []
    assert model.prompt_in_episode(turn, ids[: len(cut) + 1], messages=messages, tools=TOOLS) == ids


def check_delivered_is_taken_back(model, data):
    """The model writes a turn as its template does, perhaps with a token lost, and is cut off anywhere."""
    question, tools = [say("user", "user0x")], TOOLS if model.options.tool_call_parser else []
    calls = [call(f"functions.run:{n}", '{"cmd": "ls"}') for n in range(data.draw(st.integers(0, 2)))]
    turn = say("assistant", "Looking.", reasoning="hm", tool_calls=calls)
    body = {"messages": question, "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    ids = model.tokenize(**body | {"messages": [*question, turn]}, add_generation_prompt=False)["tokens"]
    prompt = model.tokenize(**body)["tokens"]
    ids = ids[next((i for i, (a, b) in enumerate(zip(ids, prompt, strict=False)) if a != b), len(prompt)) :]
    lost, end = data.draw(st.integers(0, 2 * len(ids))), data.draw(st.integers(1, len(ids)))
    ids = (ids[:lost] + ids[lost + 1 :])[:end]
    delivered = model.choice(ids, "length", **body, separate_reasoning=data.draw(st.booleans()))["message"]
    results = [result(each["id"], f"tool{n}x") for n, each in enumerate(delivered.get("tool_calls") or [])]
    following = results + data.draw(st.sampled_from([[], [say("user", "user1x")]]))
    check_nothing_is_lost(model, [*question, delivered, *following], tools)


def rounds(count):
    """Of one call or two, each with its results."""
    messages = []
    for number in range(count):
        calls = [call(f"call_{number}_{n}", '{"cmd": "ls"}') for n in range(1 + number % 3 // 2)]
        messages += [calling(*calls), *(result(each["id"], "Seen.") for each in calls)]
    return messages


def check_rounds_left_out(model, messages, data):
    turns = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    assume(turns)
    turn = data.draw(st.sampled_from(turns))
    place, more = data.draw(st.sampled_from([each for each in turns if each <= turn])), rounds(9)
    messages = [*messages[:place], *more, *messages[place:], *data.draw(st.sampled_from([[], [say("user", "Go.")]]))]
    assume(messages[-1]["role"] != "assistant")
    turn, sampled = turn + len(more), model.encode("sampled")
    in_episode = model.prompt_in_episode(turn, sampled, messages=messages, tools=TOOLS)
    # A client's own tokens are checked against all the earlier messages, so those are rendered.
    messages[turn] = messages[turn] | {"prompt_token_ids": [], "generation_token_ids": sampled}
    assert model.decode(in_episode) == prompt_of(model, messages)
