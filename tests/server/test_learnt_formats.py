"""What a user sees of a format that was learnt, and of one that could not be."""

import json
import re
import shlex
import shutil

from tokenizers import Tokenizer

from support import made_up
from support.engine import Engine, Script
from support.models import TOOLS
from support.processes import run, serving

OUTPUT = '<plan>\nHm.\n</plan>\nYes.<act>run<with>{"cmd": "ls"}</act><|im_end|>'


def script(folder):
    return Script(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(OUTPUT).ids)


def test_the_banner_shows_it_and_a_recording_replays_without_the_model(tmp_path):
    folder = made_up.build(tmp_path / "model")
    with Engine(folder) as engine, serving("--backend", engine.url, "--record", tmp_path / "kept") as server:
        engine.play(script(folder))
        reply, banner = server.chat(tools=TOOLS).json(), server.log()
        shown = re.findall(r"^(?:Reasoning|Tool calls) +learnt from the template: (.*)", banner, re.MULTILINE)
    shutil.rmtree(folder)
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Yes.")
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "run", "arguments": '{"cmd": "ls"}'}]
    (recording,) = (tmp_path / "kept").iterdir()
    assert json.loads(run("replay", recording).stdout) == reply

    reasoning, calls = (shlex.split(each)[0] for each in shown)
    assert (
        json.loads(run("replay", recording, "--reasoning-parser", reasoning, "--tool-call-parser", calls).stdout)
        == reply
    )


def test_the_banner_and_the_reply_warn_of_an_unknown_format(tmp_path):
    folder = made_up.build(tmp_path, call=made_up.LISTED_CALL)
    with Engine(folder) as engine, serving("--backend", engine.url) as server:
        engine.play(script(folder))
        choice = server.choice(tools=TOOLS)
        assert re.search(
            r"Tool calls +unknown\n.*Warning: no format .* reads this template's tool calls", server.log(), re.DOTALL
        )
    assert [warning["code"] for warning in choice["tokenkeep"]["warnings"]] == ["unknown_format"]


def test_the_banner_names_a_block_by_its_markers(server):
    assert re.search("Reasoning +<think>…</think>\n", server.log())
