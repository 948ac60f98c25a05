"""An episode of a real harness, whose model is a script."""

import json
from contextlib import contextmanager

from tokenizers import Tokenizer

from . import harnesses
from .engine import Engine, Script
from .episodes import check_sixth_law
from .processes import serving

TASK, NEXT = "Tidy the shop.", "Is anything left?"
URL = "/episodes/shop"


def calling(name, **arguments):
    """Compact JSON and odd spacing: rendering this again would give other tokens."""
    call = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"<think>\nI  need {name}\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"


def warnings_of(sample):
    return [warning["code"] for turn in sample["turns"] for warning in turn["warnings"]]


class Episode:
    def __init__(self, server, engine, home):
        self.server, self.engine, self.home = server, engine, home
        self.project = harnesses.project(home)
        self.tokenizer = Tokenizer.from_file(f"{engine.model}/tokenizer.json")
        self.prompts, self.generations = [], []

    def answer_with(self, model):
        """`model` gives the output for each prompt."""
        self.engine.play(lambda request: self._script(request, model))

    def play(self, lines, model):
        """Follows `lines` of the manual to their end, and checks the sixth law."""
        self.answer_with(model)
        lines = lines.replace("TASK", TASK).replace("NEXT", NEXT)
        self.printed = harnesses.follow(lines, self.server.url + URL, self.home)
        episode = self.server.post(f"{URL}/finish").raise_for_status().json()
        self.samples, self.errors = episode["samples"], episode["errors"]
        check_sixth_law(self.samples, self.generations)

    def _script(self, request, model):
        self.prompts.append(self.decode(request["input_ids"]))
        output = model(self.prompts[-1])
        ids = self.tokenizer.encode(output).ids
        room = request["sampling_params"]["max_new_tokens"] or len(ids)
        self.generations.append((request["input_ids"], ids[:room]))
        if len(ids) > room:
            return Script(ids[:room], "length", step=8)
        if not output.endswith("<|im_end|>"):  # it ends in a stop string, which an engine runs past
            return Script(ids + self.tokenizer.encode(" and so on<|im_end|>").ids, step=8)
        return Script(ids, step=8)

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def roles(self):
        return sorted(sample["role"] for sample in self.samples)

    def sample(self, role):
        (sample,) = (sample for sample in self.samples if sample["role"] == role)
        return sample


@contextmanager
def episode_in(folder, model, context):
    home = folder / "home"
    home.mkdir()
    with Engine(model) as engine:
        engine.context = context
        with serving("--backend", engine.url, "--episodes", folder / "episodes.db") as server:
            yield Episode(server, engine, home)
