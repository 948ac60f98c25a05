"""Starts the servers, on loopback, and ends them."""

import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from .environments import ROOT, foreign_variables, variables

HOST = "127.0.0.1"
AS_TRAINER = {"authorization": "Bearer trainer"}
_START_SECONDS = 180
_LOOPBACK = (HOST, f"::ffff:{HOST}")  # gRPC binds the same address through an IPv6 socket


class Parsers(NamedTuple):
    """By a peer's own names."""

    reasoning: str
    tools: str


_DYNAMO_QWEN3, _SMG_QWEN3 = Parsers("qwen3", "hermes"), Parsers("qwen3", "qwen")


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    start_seconds: float
    log: IO[bytes]
    """Its output. It shares this file's offset, so read with `os.pread` while it runs."""

    def url(self, path: str) -> str:
        return f"http://{HOST}:{self.port}{path}"

    def cpu_seconds(self) -> float:
        """User and system time of all threads. This is `clock_getcpuclockid`; /proc counts only in 10 ms ticks."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def wait_until_idle(self) -> None:
        """Until it and its children together use under a tenth of a core."""
        family = [self.process, *self.process.children()]
        for member in family:
            member.cpu_percent()  # each call measures from the last
        while True:
            time.sleep(0.5)
            if sum(member.cpu_percent() for member in family) < 10:
                return

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def peak(self) -> int:
        """In bytes, since `reset_peak`."""
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(kilobytes) * 1024

    def reset_peak(self) -> int:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.peak()


@contextmanager
def engine(*arguments: str, module: str = "benchmarks.engine", port: int | None = None) -> Iterator[Server]:
    port = port or _free_port()
    with _running([sys.executable, "-m", module, str(port), *arguments], port, variables()) as server:
        yield server


@contextmanager
def relay(backend: Server) -> Iterator[Server]:
    port = _free_port()
    with _running(
        [sys.executable, "-m", "benchmarks.relay", str(port), str(backend.port)], port, variables()
    ) as server:
        yield server


@contextmanager
def tokenkeep(folder: Path, backend: Server, *flags: str, under: Sequence[str] = ()) -> Iterator[Server]:
    port = _free_port()
    command = [*under, sys.executable, "-m", "tokenkeep_frontend", "serve", "--model", str(folder)]
    command += ["--backend", backend.url(""), "--host", HOST, "--port", str(port), *flags]
    with _running(command, port, variables()) as server:
        yield server


def keeping(store: Path | str) -> list[str]:
    """The flags for episodes."""
    return ["--episodes", str(store), "--trainer-key", "trainer"]


@contextmanager
def dynamo(python: str, folder: Path, *flags: str, parsers: Parsers = _DYNAMO_QWEN3) -> Iterator[tuple[Server, Server]]:
    """Dynamo's Rust frontend, and its engine."""
    # Left to itself, Dynamo listens on an outward interface.
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    with tempfile.TemporaryDirectory() as scratch:
        environment = foreign_variables() | dict.fromkeys(hosts, HOST) | {"DYN_FILE_KV": scratch}
        port = _free_port()
        command = [python, "-m", "benchmarks.dynamo_engine", str(port), str(folder), *parsers]
        with _running(command, port, environment) as backend:
            port = _free_port()
            command = [python, "-m", "dynamo.frontend", "--http-host", HOST, "--http-port", str(port)]
            command += ["--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq"]
            command += ["--router-mode", "round-robin", *flags]
            with _running(command, port, environment, ready=("/v1/models", b"scripted")) as frontend:
                yield frontend, backend


@contextmanager
def smg(python: str, folder: Path, parsers: Parsers = _SMG_QWEN3) -> Iterator[tuple[Server, Server]]:
    """SMG with its prefix cache, and its engine. It parses only in gRPC mode."""
    environment = foreign_variables()
    port, grpc_port = _free_port(), _free_port()
    command = [python, "-m", "benchmarks.smg_engine", str(port), str(grpc_port), str(folder)]
    with _running(command, port, environment) as backend:
        port = _free_port()
        command = [python, "-m", "smg.launch_router", "--host", HOST, "--port", str(port)]
        command += ["--prometheus-host", HOST, "--prometheus-port", str(_free_port())]
        command += ["--worker-urls", f"grpc://{HOST}:{grpc_port}", "--worker-startup-check-interval", "1"]
        command += ["--model-path", str(folder), "--tokenizer-cache-enable-l1", "--policy", "round_robin"]
        command += ["--reasoning-parser", parsers.reasoning, "--tool-call-parser", parsers.tools, "--log-level", "warn"]
        with _running(command, port, environment, ready=("/readiness", b"")) as frontend:
            yield frontend, backend


@contextmanager
def sglang(folder: Path, *flags: str) -> Iterator[Server]:
    port = _free_port()
    command = [str(ROOT / "tests/live/sglang-cpu"), str(folder), str(port), "--served-model-name", "tiny"]
    command += ["--max-total-tokens", "32768", *flags]
    with _running(command, port, dict(os.environ)) as server:
        children = server.process.children(recursive=True)
        try:
            yield server
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def timed_python(*arguments: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    """Runs Python to its end, and gives its seconds of CPU too. Servers that still run add nothing to those."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=variables(), capture_output=True, encoding="utf-8", check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, result


def check_loopback(server: Server) -> None:
    for connection in server.process.net_connections():
        if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr[0] not in _LOOPBACK:
            raise RuntimeError(f"{server.process.cmdline()} listens beyond loopback, on {connection.laddr}")


@contextmanager
def _running(
    command: list[str], port: int, environment: dict[str, str], ready: tuple[str, bytes] = ("/health", b"")
) -> Iterator[Server]:
    # For this process and its children: each stream takes a file in all of them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryFile() as log:
        started = time.monotonic()
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _answers(port, *ready):
                if child.poll() is not None or time.monotonic() - started > _START_SECONDS:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read().decode(errors='replace')[-4000:]}")
                time.sleep(0.02)
            server = Server(port, psutil.Process(child.pid), time.monotonic() - started, log)
            check_loopback(server)
            yield server
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
            child.kill()
            child.wait()


def _answers(port: int, path: str, expected: bytes) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status == 200 and expected in response.read()
    return False


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
