"""Conversations that grow as an agent's do, with all that may befall one. The cache must change none of their prompts."""

import json
import random
from itertools import count

from tokenkeep.formats import Format

from .frontend import CHAT, MESSAGES, RESPONSES, ApiError
from .histories import TOOLS, call, calling, result, say
from .vision import parts, picture

ROUTES = CHAT, RESPONSES, MESSAGES
ODD_TEXTS = [
    "", " ", " {} \n", "\n\n{}", '"{}" \\ \t', "{} é 茶 🍵", "e\u0301 {}\u00a0", "{} <|im_end|>", "<|im_start|>user\n{}",
    "{} <|im_", "end|> {}", "{}<", "<think>hm</think>{}", "{} </think> so", "[THINK]hm[/THINK]{}", "{}<tool_call>",
    "<tool_response>{}</tool_response>", "<|channel|>analysis<|message|>hm<|end|>{}", "{} </s>", "raise",
]  # fmt: skip
ODD_ARGUMENTS = ["{}", '{"cmd": "l', "null", "[1]", '{"cmd":1.0,"x":[true]}', '{"cmd": "\\u003c|im_end|>"}']
ODD_IDS = ["", "same", "abcdefghi", "functions.run:0", "functions.wait:1", "call_é<", "<|im_end|>"]
VARIABLES = [
    {}, {"enable_thinking": True}, {"enable_thinking": False}, {"reasoning_effort": "low"}, {"add_vision_id": True},
    {"preserve_thinking": True, "clear_thinking": False}, {"open_thinking": 1},
]  # fmt: skip


class Agent:
    """Its messages are chat's, but for content with images, which is a list of texts and URLs."""

    def __init__(self, model, seed, route=CHAT, *, images=False):
        self.route = route
        self._random = random.Random(seed)
        self._numbers = count()
        self._own_id = Format.of(model.options).call_id
        self._images = images
        self._oddness = self._random.choice([0, 0.03, 0.15])
        self._thoughtfulness = self._random.choice([0, 0.15, 0.6, 1])
        self.tools, self.variables = TOOLS, self._random.choice(VARIABLES)
        self.messages = [say("system", "Be brief. " * 40)] * self._random.randrange(2) + [say("user", "Begin.")]
        self.add_rounds(8)

    def add_rounds(self, rounds=1):
        for _ in range(rounds):
            calls = [self._call() for _ in range(self._random.choice([1, 1, 1, 2, 3]))]
            turn = calling(*calls, content=self._text("Words") if self._chance(0.4) else "")
            if self._chance(self._thoughtfulness):
                turn["reasoning_content"] = self._text("Thought")
            results = [result(each["id"], self._content("Result", "seen " * 30)) for each in calls]
            self._random.shuffle(results)
            if self._chance(self._oddness):
                stray = result(self._random.choice(ODD_IDS), self._text("Stray"))
                results = self._random.choice([results[1:], results + results[:1], [stray, *results[1:]]])
            self.messages += [turn, *results]

    def next_body(self):
        changes = self._edit, self._remove, self._go_back, self._ask, self._instruct, self._retool, self._set_variables
        if self._chance(0.25):
            self._random.choice(changes)()
        if self._chance(0.9):
            self.add_rounds(self._random.choice([1, 1, 1, 1, 2, 5]))
        if self._chance(0.05):
            return self.body(say("assistant", self._text("Prefill"))) | {"continue_final_message": True}
        return self.body() | {"add_generation_prompt": self._chance(0.95)}

    def body(self, *more):
        return body_of([*self.messages, *more], self.route, self.tools, **self.variables)

    def _edit(self):
        index = self._random.randrange(len(self.messages))
        key = self._random.choice(["content", "content", "reasoning_content"])
        self.messages[index] = self.messages[index] | {key: self._text("Edited")}

    def _remove(self):
        del self.messages[self._random.randrange(len(self.messages))]

    def _go_back(self):
        del self.messages[max(2, len(self.messages) - self._random.randint(1, 6)) :]

    def _ask(self):
        answer = say("assistant", self._text("Answer"), reasoning_content=self._text("Thought"))
        self.messages += [answer] * self._random.randrange(2) + [say("user", self._content("Question"))]

    def _instruct(self):
        self.messages.append(say("system", self._text("Rule")))

    def _retool(self):
        self.tools = self._random.choice([TOOLS, TOOLS[:1], TOOLS[::-1], []])

    def _set_variables(self):
        self.variables = self._random.choice(VARIABLES)

    def _call(self):
        number, name = next(self._numbers), self._random.choice(["run", "wait"])
        call_id, arguments = self._own_id(name, number, str(number)), json.dumps({"cmd": self._text("look")})
        if self._chance(self._oddness):
            call_id = self._random.choice(ODD_IDS)
        if self._chance(self._oddness):
            arguments = self._random.choice(ODD_ARGUMENTS)
        return call(call_id, arguments, name)

    def _content(self, word, padding=""):
        text = self._text(word, padding)
        if self._images and self._chance(0.1):
            return [text, picture(64, shade=self._random.randrange(3))]
        return text

    def _text(self, word, padding=""):
        form = self._random.choice(ODD_TEXTS) if self._chance(self._oddness) else "{}"
        return form.format(f"{word} {padding}{next(self._numbers)}")

    def _chance(self, probability):
        return self._random.random() < probability


def outcome(model, route, body):
    """A prompt's IDs, or all that its refusal says."""
    try:
        if route == CHAT and not model.options.tool_call_parser:
            return model.tokenize(**body)["tokens"]
        return model.prompt(route, **body)
    except ApiError as error:
        return error.status, error.code, error.param, error.message


def check_same(cached, plain, route, body):
    """Returns whether there was a prompt."""
    got, wanted = outcome(cached, route, body), outcome(plain, route, body)
    if got != wanted:
        assert _readable(cached, got) == _readable(plain, wanted)
        raise AssertionError("the same text has other IDs")
    return isinstance(wanted, list)


def check_agents(cached, plain, seed, *, agents=3, turns=10, images=False):
    """They take turns at random. Returns the share of their requests that had a prompt."""
    routes = ROUTES if plain.options.tool_call_parser else [CHAT]  # the others refuse tools of an unknown format
    chance = random.Random(seed)
    first = chance.randrange(len(routes))
    everyone = [Agent(plain, f"{seed} {n}", routes[(first + n) % len(routes)], images=images) for n in range(agents)]
    order = chance.sample(everyone * turns, agents * turns)
    return sum(check_same(cached, plain, agent.route, agent.next_body()) for agent in order) / len(order)


def plain_rounds(model, numbers, text="Seen."):
    """Each has one call, with an ID in the model's own form."""
    messages = []
    for number in numbers:
        call_id = Format.of(model.options).call_id("run", number, str(number))
        messages += [calling(call(call_id, '{"cmd": "ls"}')), result(call_id, f"{text} {number} " + "word " * 20)]
    return messages


def body_of(messages, route=CHAT, tools=TOOLS, **variables):
    write = {CHAT: _as_chat, RESPONSES: _as_responses, MESSAGES: _as_messages}[route]
    return write(messages, tools) | {"chat_template_kwargs": variables}


def renderings_of_late_turns(model, route=CHAT):
    """The number of messages in each, for the turns that follow one of 61 messages."""
    bodies = [body_of([say("user", "Go."), *plain_rounds(model, range(last))], route) for last in range(30, 38)]
    outcome(model, route, bodies[0])
    with model.renderings() as counts:
        assert all(isinstance(outcome(model, route, body), list) for body in bodies[1:])
    return counts


def _readable(model, found):
    return model.decode(found) if isinstance(found, list) else found


def _parts(content, dialect):
    return content if isinstance(content, str) else parts(*content, dialect=dialect)


def _as_chat(messages, tools):
    return {"messages": [each | {"content": _parts(each["content"], "chat")} for each in messages], "tools": tools}


def _as_responses(messages, tools):
    items = []
    for message in messages:
        content = _parts(message["content"], "responses")
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
            continue
        if message["role"] == "assistant" and "reasoning_content" in message:
            items.append({"type": "reasoning", "content": message["reasoning_content"]})
        items.append(say(message["role"], content))
        for each in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": each["id"], **each["function"]})
    return {"input": items, "tools": [{"type": "function", **tool["function"]} for tool in tools]}


def _as_messages(messages, tools):
    functions = [tool["function"] for tool in tools]
    return {
        "messages": list(map(_as_blocks, messages)),
        "tools": [{"name": each["name"], "input_schema": each["parameters"]} for each in functions],
        "max_tokens": 1,
    }


def _as_blocks(message):
    content = _parts(message["content"], "messages")
    if message["role"] == "tool":
        return say("user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}])
    if message["role"] != "assistant":
        return say(message["role"], content)
    blocks = [{"type": "thinking", "thinking": message.get("reasoning_content", "")}, {"type": "text", "text": content}]
    for each in message.get("tool_calls", []):
        name, arguments = each["function"]["name"], each["function"]["arguments"]
        given = json.loads(arguments) if arguments.endswith("}") else {"cmd": arguments}
        blocks.append({"type": "tool_use", "id": each["id"], "name": name, "input": given})
    return say("assistant", blocks)
