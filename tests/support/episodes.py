"""A harness and its trainer, in any dialect, and the sixth law."""

import json
import re
import shutil
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from uuid import uuid4

from support.engine import Engine, Script, logprob
from support.frontend import in_this_process
from support.histories import TOOLS, call, result, say
from support.processes import add_up, events_of

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
DATA = Path(__file__).parents[1] / "data"
HELLO = [say("user", "Hello")]


def calling(cmd):
    """Compact JSON and odd spacing: rendering this again would give other tokens."""
    return f'<think>\nI  need it\n</think>\n\n<tool_call>\n{{"name":"run","arguments":{{"cmd":"{cmd}"}}}}\n</tool_call><|im_end|>'


def answering(text, reasoning="so"):
    return f"<think>\n{reasoning}\n</think>\n\n{text}<|im_end|>"


def check_sixth_law(samples, generations):
    """`generations` has the prompt and the kept tokens of each reply that was delivered."""
    trained = []
    for sample in samples:
        for place, loss, score in zip(
            _places(sample["input_ids"]), sample["loss_mask"], sample["logprobs"], strict=True
        ):
            assert loss or score == 0
            trained += [(place, score)] * loss
    sampled = []
    for prompt, ids in generations:
        places = _places(prompt + ids)[len(prompt) :]
        sampled += [(places[i], logprob(i, token)) for i, token in enumerate(ids)]
    assert sorted(trained) == sorted(sampled)


def _places(ids):
    """Each token's position and ID, and a hash of all before it. Copies of a real harness's prefixes take gigabytes."""
    hashes = accumulate(ids, lambda before, token: hash((before, token)), initial=0)
    return list(zip(range(len(ids)), ids, hashes, strict=False))


class Rollout:
    def __init__(self, http, engine, tokens, name=None):
        self.http, self.engine, self.tokens = http, engine, tokens
        self.id = name or uuid4().hex
        self.url = f"/episodes/{self.id}"
        self.generations = []

    def send(self, messages, dialect="chat", headers=None, tools=TOOLS, **fields):
        return self.http.post(
            self.url + ROUTES[dialect], json=body_of(dialect, messages, tools) | fields, headers=headers
        )

    def stream(self, messages, dialect, **fields):
        body = body_of(dialect, messages, TOOLS) | {"stream": True, **fields}
        return self.http.stream("POST", self.url + ROUTES[dialect], json=body)

    def sample(self, messages, output, dialect="chat", end="stop", **fields):
        """The response, to a request that the engine answers with `output`."""
        ids = self.tokens(output)
        self.engine.play(Script(ids, end))
        response = self.send(messages, dialect, **fields)
        assert response.status_code == 200, response.text
        self.generations += [(request["input_ids"], ids) for request in self.engine.requests]
        return response

    def turn(self, messages, output, dialect="chat", **fields):
        """The history with the reply, as a careless harness keeps it, and a result for each call."""
        return [*messages, *kept_of(self.sample(messages, output, dialect, **fields), dialect)]

    def put(self, **settings):
        return self.http.put(self.url, json=settings)

    def finish(self, **fields):
        return self.http.post(f"{self.url}/finish", json=fields)

    def samples(self):
        """Once they are seen to keep the sixth law."""
        samples = self.http.get(self.url).raise_for_status().json()["samples"]
        check_sixth_law(samples, self.generations)
        return samples

    def shape(self):
        """For each sample, its count of turns, and its branch's reason and message."""
        return [(len(each["turns"]), *[*(each["branch"] or {}).values()][:2]) for each in self.samples()]

    def warnings(self):
        """The codes of each turn of the last sample."""
        return [[each["code"] for each in turn["warnings"]] for turn in self.samples()[-1]["turns"]]


def last_prompt(rollout):
    return rollout.http.post("/detokenize", json={"tokens": rollout.generations[-1][0]}).json()["text"]


def rewritten(messages, index, **function):
    """With this name or these arguments in each call of the message at `index`."""
    messages, reply = list(messages), messages[index]
    calls = [each | {"function": each["function"] | function} for each in reply["tool_calls"]]
    messages[index] = reply | {"tool_calls": calls}
    return messages


def kept_of(response, dialect, with_our_ids=False):
    """The reply without its reasoning, trimmed, with its arguments respaced; then a result for each call."""
    is_streamed = response.headers["content-type"].startswith("text/event-stream")
    text, calls = {"chat": _from_chat, "responses": _from_responses, "messages": _from_messages}[dialect](
        response, is_streamed
    )
    if dialect == "chat" and is_streamed and not with_our_ids:
        calls = [(uuid4().hex, name, arguments) for _, name, arguments in calls]
    calls = [call(call_id, json.dumps(json.loads(arguments), indent=1), name) for call_id, name, arguments in calls]
    return [say("assistant", text.strip(), tool_calls=calls), *(result(each["id"], "done") for each in calls)]


def _from_chat(response, is_streamed):
    if is_streamed:
        total = add_up(response.text)
        ids = re.findall(r'"id":"([^"]+)","type":"function"', response.text)
        calls = zip(ids, total["calls"].values(), strict=True)
        return total["content"], [(call_id, each["name"], each["arguments"]) for call_id, each in calls]
    message = response.json()["choices"][0]["message"]
    return message["content"], [(each["id"], *each["function"].values()) for each in message.get("tool_calls", [])]


def _from_responses(response, is_streamed):
    items = (events_of(response.text)[-1]["response"] if is_streamed else response.json())["output"]
    text = "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
    return text, [(item["call_id"], item["name"], item["arguments"]) for item in items if "call_id" in item]


def _from_messages(response, is_streamed):
    blocks = [] if is_streamed else response.json()["content"]
    for event in events_of(response.text) if is_streamed else ():
        blocks += [event["content_block"]] if "content_block" in event else []
        for key in event.get("delta", {}).keys() & {"text", "partial_json"}:
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    calls = [
        (each["id"], each["name"], each.get("partial_json") or json.dumps(each["input"]))
        for each in blocks
        if "id" in each
    ]
    return "".join(block.get("text", "") for block in blocks), calls


def body_of(dialect, messages, tools):
    functions = [tool["function"] for tool in tools]
    if dialect == "responses":
        items = [item for message in messages for item in _items(message)]
        return {"input": items, "tools": [{"type": "function", **each} for each in functions]}
    if dialect == "messages":
        theirs = [
            {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
            for each in functions
        ]
        return {"messages": [_blocks(message) for message in messages], "tools": theirs, "max_tokens": 10**6}
    return {"messages": messages, "tools": tools}


def _items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    calls = [
        {"type": "function_call", "call_id": each["id"], **each["function"]} for each in message.get("tool_calls", [])
    ]
    return [say(message["role"], message["content"]), *calls]


def _blocks(message):
    if message["role"] == "tool":
        return say(
            "user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
        )
    functions = [(each["id"], *each["function"].values()) for each in message.get("tool_calls", [])]
    calls = [
        {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(text)}
        for call_id, name, text in functions
    ]
    return say(message["role"], [{"type": "text", "text": message["content"]}, *calls])


def as_in_format_1(value):
    """Episodes, samples or rows, without the keys that were added since."""
    if isinstance(value, list):
        return list(map(as_in_format_1, value))
    if not isinstance(value, dict):
        return value
    assert value.get("sampling") is None, "nothing is known of it"
    added = "settings", "sampling", "labels", "errors", "role", "agent", "sample", "group", "rewards", "limit"
    return {key: as_in_format_1(each) for key, each in value.items() if key not in added}


def copy_of(name, folder):
    """Of a store that an earlier release wrote."""
    return Path(shutil.copy(DATA / f"episodes/{name}.db", folder))


def released(name):
    """The episodes in that store, as its release showed them."""
    episodes = json.loads((DATA / f"episodes/{name}.json").read_text())
    return episodes if isinstance(episodes, list) else [episodes]


@contextmanager
def trainer_of(store):
    with Engine(DATA / "model") as engine, in_this_process(engine, store, fast_encoder=False) as (trainer, _):
        yield trainer


def episodes_in(store):
    with trainer_of(store) as trainer:
        return [trainer.get(f"/episodes/{each['id']}").json() for each in trainer.get("/episodes").json()["data"]]


def locking(connection, script):
    """Another program takes the store while the engine generates."""
    return lambda _: connection.execute("BEGIN IMMEDIATE") and script
