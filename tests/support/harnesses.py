"""Runs agents' real harnesses, unmodified, and sees that they reach for nothing but the server."""

import os
import re
import shlex
import socketserver
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from .docs import ROOT, live_blocks


@contextmanager
def _confined(home):
    """An environment whose proxy is a dead end on loopback, which notes who tried it."""
    attempts = []
    (home / "tmp").mkdir(exist_ok=True)

    class DeadEnd(socketserver.StreamRequestHandler):
        def handle(self):
            attempts.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), DeadEnd) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        proxies = dict.fromkeys(
            ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], f"http://127.0.0.1:{proxy.server_address[1]}"
        )
        try:
            yield {
                "PATH": os.environ["PATH"],
                "HOME": str(home),
                "TMPDIR": str(home / "tmp"),
                "TMUX_TMPDIR": str(home),
                "NO_PROXY": "127.0.0.1",
                **proxies,
            }
        finally:
            proxy.shutdown()
    assert attempts == []


def project(home):
    """Where a harness works."""
    folder = home / "project"
    folder.mkdir(exist_ok=True)
    return folder


def _output(command, home, typed="", **variables):
    with _confined(home) as environment:
        result = subprocess.run(
            command,
            cwd=project(home),
            env=environment | variables,
            input=typed,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.splitlines()


def python_harness(name, mode, base, questions, home):
    """The answers of a script in `tests/live/harnesses`."""
    python = Path(os.environ["TOKENKEEP_LIVE_HOME"], "harnesses/bin/python")
    return _output([python, ROOT / f"tests/live/harnesses/{name}.py", base, mode, *questions], home)


def python_lines(program, base, home):
    """What a program prints that begins with an SDK's lines from the manual."""
    python = Path(os.environ["TOKENKEEP_LIVE_HOME"], "harnesses/bin/python")
    return _output([python, "-c", program.replace("http://127.0.0.1:8000", base)], home)


def mini_swe_agent(base, questions, home):
    """Its command from the manual. It takes a later question when it wants to finish."""
    (command,) = live_blocks("reference/harnesses.md", "mini-swe-agent")
    path = f"{Path(os.environ['TOKENKEEP_LIVE_HOME'], 'harnesses/bin')}:{os.environ['PATH']}"
    first, *later = questions
    command = command.replace("http://127.0.0.1:8000", base).replace("TASK", shlex.quote(first))
    typed = "".join(f"{line}\r" for line in [*later, ""])
    _output(["bash", "-c", f"{command.strip()} --yolo"], home, typed, PATH=path, MSWEA_CONFIGURED="true")


def section(heading):
    """Of the manual's page on harnesses."""
    page = (ROOT / "docs/reference/harnesses.md").read_text()
    return re.search(f"^## {heading}\n(.*?)(?=^## |\\Z)", page, re.DOTALL | re.MULTILINE)[1]


def files_in(lines):
    """The text of each file that a section shows, by its path from the home folder."""
    return dict(re.findall(r"In `~/(\S+)`:\n\n```\w+ live\n(.*?)```", lines, re.DOTALL))


def program_in(lines):
    """Its language and its text."""
    return re.search(r"```(sh|python|js) live\n(.*?)```", lines, re.DOTALL).groups()


def follow(lines, base, home):
    """Does what a section of the manual says: writes its files, and runs its program. Returns what that printed."""
    live = Path(os.environ["TOKENKEEP_LIVE_HOME"])
    lines = lines.replace("http://127.0.0.1:8000", base)
    for name, text in files_in(lines).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)

    language, program = program_in(lines)
    if language == "sh":
        command = ["bash", "-ec", program]
    elif language == "python":
        package = re.search(r"^from (\w+)", program, re.MULTILINE)[1]
        command = [live / package / "bin/python", "-c", program]
    else:
        (home / "node_modules").symlink_to(live / "more-agents/node_modules")
        command = ["node", "--input-type=module", "--eval", program]
    folders = ["agents/node_modules/.bin", "more-agents/node_modules/.bin", "runtimes/bin", "aider/bin"]
    path = os.pathsep.join([*(str(live / folder) for folder in folders), os.environ["PATH"]])
    return "\n".join(_output(command, home, PATH=path))
