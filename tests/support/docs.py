"""Runs the manual's examples, as a reader who follows a page would.

    def test_limits(reader):  # the fixture is in tests/docs/conftest.py
        reader.serve("--episodes", "episodes.db")  # unless the page starts its own server
        reader.follow("reference/episodes.md", "Limits", "Errors")  # no heading means the whole page
        assert reader.names["sample"].limit == "turns"

`follow` runs the fenced blocks under those headings and their subheadings, in the page's order, in a temporary
folder, over the scripted engine. The words after a block's backticks say what it is. GitHub shows only the first.

| Block | What happens |
|---|---|
| python | It is executed in `reader.names`, where a test can also put what the page takes for granted. |
| sh | It runs in bash and must succeed, or end as in `sh status=1`. Its `export`s last. |
| sh, of plain `tokenkeep` commands only | These are forked, which is much quicker. `tokenkeep serve` replaces the server on its port and stays up. With no `--backend` or `--replay` it gets the scripted engine. |
| text model | The model writes this and an EOS for its next request, up to the token limit. Several blocks queue up, and the last repeats. Put it before the code, or between a request and its output. |
| json request | The body of a POST to /v1/chat/completions, or to another route as in `json request /v1/messages`. It must get a 200, or what `status=400` says. |
| http | The same, written as `POST /route`, any headers, a blank line and the body. Both carry the trainer's key. |
| text output | It must equal what the last block printed, or the body of the last reply. `...` stands for any text, and runs of white space are alike. |
| json output | The same as JSON. An object may leave keys out, "..." stands for any value or part of a string, and a list that ends in "..." may go on. |
| ANY file=NAME | It is written to that file. |
| ANY live | It needs what the runner lacks, such as SGLang, a harness or an install. `follow` passes over it, and some test must take it from `live_blocks`. |

Pages say http://127.0.0.1:8000 for the server and http://127.0.0.1:30000 for the engine. `reader.stand_ins` maps such
texts to the real ones, and outputs are mapped back. Add to it, as in `reader.stand_ins["Qwen/Qwen3-8B"] = str(folder)`.

tests/docs/test_pages.py fails if a block is in no call of `follow` or `live_blocks`. It reads the tests' source, so give
those two their page and headings as literal strings.
"""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stdout
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

from . import processes
from .engine import Script

ROOT = Path(__file__).parents[2]
_HEADING_OR_BLOCK = re.compile(r"^(#+) ([^\n]+)|^( *)(```+)([^\n]*)\n(.*?)^ *\4$", re.MULTILINE | re.DOTALL)
_PLAIN_COMMAND = re.compile(r"tokenkeep [^|&;<>$`*]*")


@dataclass(frozen=True)
class Block:
    place: str
    """The page and the line."""
    headings: tuple[str, ...]
    """All that it stands under."""
    words: tuple[str, ...]
    text: str

    def option(self, name, default=None):
        return dict(word.split("=", 1) for word in self.words if "=" in word).get(name, default)


def blocks(page, *headings):
    """`page` is a path from docs/, such as "guides/train.md" or "../README.md"."""
    source, above, found = (ROOT / "docs" / page).read_text(), {}, []
    for match in _HEADING_OR_BLOCK.finditer(source):
        marks, title, indent, _, words, text = match.groups()
        if marks:
            above = {level: name for level, name in above.items() if level < len(marks)} | {len(marks): title}
        else:
            line = source.count("\n", 0, match.start()) + 1
            text = re.sub(f"(?m)^{indent}", "", text)
            found.append(Block(f"{page}:{line}", tuple(above.values()), tuple(words.split()), text))
    for heading in headings:
        assert any(heading in block.headings for block in found), f"{page} has no example under {heading!r}"
    return [block for block in found if not headings or {*headings} & {*block.headings}]


def live_blocks(page, *headings):
    """The text of each block that is marked `live`."""
    texts = [block.text for block in blocks(page, *headings) if "live" in block.words]
    assert texts, f"{page} has no live block under {headings}"
    return texts


def as_typed(lines, url):
    """The command that runs a live block's lines from any folder, in this environment and against this server."""
    lines = lines.replace(".venv/bin", str(Path(sys.executable).parent)).replace(" docs/", f" {ROOT}/docs/")
    return ["bash", "-euc", lines.replace("http://127.0.0.1:8000", url)]


def fits_text(shown, real):
    pieces = [re.escape(" ".join(piece.split())) for piece in shown.split("...")]
    return re.fullmatch(".*".join(pieces), " ".join(real.split())) is not None


def fits_json(shown, real):
    if shown == "...":
        return True
    if isinstance(shown, dict) and isinstance(real, dict):
        return all(key in real and fits_json(value, real[key]) for key, value in shown.items())
    if isinstance(shown, list) and isinstance(real, list):
        if shown[-1:] == ["..."]:
            shown, real = shown[:-1], real[: len(shown) - 1]
        return len(shown) == len(real) and all(map(fits_json, shown, real))
    if isinstance(shown, str) and isinstance(real, str) and "..." in shown:
        return fits_text(shown, real)
    return shown == real and isinstance(shown, bool) == isinstance(real, bool)


class Reader(ExitStack):
    """A context, within which `folder` is the working directory. `tokens` encodes text for the engine's model."""

    def __init__(self, folder, engine, tokens, eos="<|im_end|>"):
        super().__init__()
        self.folder, self.engine, self.tokens, self.eos = folder, engine, tokens, eos
        self.names = {"__name__": "__main__"}
        self.stand_ins = {"http://127.0.0.1:30000": engine.url}
        self.server = None
        """The one that was started last."""
        self.printed = ""
        """By the last block."""
        self._servers, self._outputs, self._output = {}, [], "Paris."

    def __enter__(self):
        self.enter_context(chdir(self.folder))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.enter_context(patch.dict(os.environ, PATH=path))
        self.engine.play(self._script)
        return self

    def model_writes(self, *outputs):
        """As `text model` blocks do. An output may also be a `Script`."""
        self._outputs += outputs

    def serve(self, *flags):
        port = flags[flags.index("--port") + 1] if "--port" in flags else 8000
        if not {"--backend", "--replay"} & {*flags}:
            flags += ("--backend", self.engine.url)
        running = self._servers.setdefault(str(port), self.enter_context(ExitStack()))
        running.close()
        self.server = running.enter_context(processes.serving(*flags, "--port", 0))
        self.stand_ins[f"http://127.0.0.1:{port}"] = self.server.url
        return self.server

    def follow(self, page, *headings):
        ahead = [block for block in blocks(page, *headings) if "live" not in block.words]
        assert ahead, f"{page} has nothing to run under {headings}"
        while ahead:
            block = ahead.pop(0)
            if "request" in block.words or "http" in block.words:
                for output in list(takewhile(lambda later: "model" in later.words, ahead)):
                    self._run(output)
                    ahead.remove(output)
            try:
                self._run(block)
            except BaseException as error:
                error.add_note(f"in the block at {block.place}")
                raise

    def _run(self, block):
        text = block.text.replace(".venv/bin/", "")
        for shown, real in self.stand_ins.items():
            text = text.replace(shown, real)
        match block.words:
            case _ if block.option("file"):
                path = self.folder / block.option("file")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            case ("text", "model"):
                self.model_writes(block.text.removesuffix("\n"))
            case ("text" | "json", "output"):
                self._compare(block)
            case ("python",):
                with redirect_stdout(io.StringIO()) as printed:
                    exec(compile(text, block.place, "exec"), self.names)
                self.printed = printed.getvalue()
            case ("sh", *_):
                status, self.printed = self._shell(text)
                assert status == int(block.option("status", 0)), self.printed
            case ("json", "request", *others):
                route = next((word for word in others if word.startswith("/")), "/v1/chat/completions")
                self._send(block, f"POST {route}\n\n{text}")
            case ("http", *_):
                self._send(block, text)
            case _:
                raise AssertionError(f"the runner does not know a block of the kind {block.words}")

    def _compare(self, block):
        printed = self.printed
        for shown, real in self.stand_ins.items():
            printed = printed.replace(real, shown)
        if block.words[0] == "json":
            assert fits_json(json.loads(block.text), json.loads(printed)), f"the real output is:\n{printed}"
        else:
            assert fits_text(block.text, printed), f"the real output is:\n{printed}"

    def _send(self, block, text):
        head, _, body = text.partition("\n\n")
        first, *lines = head.splitlines()
        headers = {"Content-Type": "application/json"} | dict(line.split(": ", 1) for line in lines)
        reply = self.server.http.request(*first.split(), headers=headers, content=body)
        self.printed = reply.text
        assert reply.status_code == int(block.option("status", 200)), reply.text

    def _shell(self, text):
        lines = [line for line in text.replace("\\\n", " ").splitlines() if line.strip()]
        if not all(map(_PLAIN_COMMAND.fullmatch, lines)):
            return self._bash(text)
        printed = ""
        for line in lines:
            _, command, *arguments = shlex.split(line, comments=True)
            if command == "serve":
                printed += self.serve(*arguments).log()
                continue
            done = processes.run(command, *arguments)
            printed += done.stdout + done.stderr
            if done.returncode:
                return done.returncode, printed
        return 0, printed

    def _bash(self, text):
        saved = self.folder / ".environment"
        script = f"trap 'env -0 > {saved}' EXIT\n{text}"
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        os.environ.update(entry.split("=", 1) for entry in saved.read_text().split("\0")[:-1])
        saved.unlink()
        return done.returncode, done.stdout + done.stderr

    def _script(self, request):
        if self._outputs:
            self._output = self._outputs.pop(0)
        if isinstance(self._output, Script):
            return self._output
        ids, limit = self.tokens(self._output + self.eos), request["sampling_params"]["max_new_tokens"]
        end = "stop" if ids[:limit] == ids else "length"
        return Script(ids[:limit], end, version=self.engine.version or Script.version)
