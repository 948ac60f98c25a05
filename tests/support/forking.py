"""Starts the `tokenkeep` command in milliseconds, by forking a process that has done its imports.

The command is a real process in a session of its own, with real signals, workers and exit status. It differs from a
fresh one in that it cannot import PyTorch, and that all forks hash strings alike. This file is also that process's
program: it ends when the tests do.
"""

import gc
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

PACKAGE = "tokenkeep_frontend"


class Forked:
    """As much of `Popen` as the tests use. The output goes to two open files."""

    def __init__(self, arguments, stdout, stderr):
        self.args, self.returncode = arguments, None
        self._socket, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_fork_server()[0], [b"+"], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        self._socket.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode())
        self._socket.shutdown(socket.SHUT_WR)
        self.pid = self._receive()

    def _receive(self):
        return int(self._socket.recv(16, socket.MSG_WAITALL))

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._socket, select.POLLIN)
            if not waiting.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._receive()
            self._socket.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _fork_server():
    ours, theirs = socket.socketpair()
    with theirs:
        # -P, or this folder's files would hide modules of the same names.
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        return ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **quiet)


def _import_everything():
    sys.modules["torch"] = None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for name in "transformers.models.auto.tokenization_auto", "httpcore", "anyio._backends._asyncio":
        import_module(name)
    for module in pkgutil.walk_packages(import_module(PACKAGE).__path__, f"{PACKAGE}."):
        if not module.name.endswith("__main__"):
            with suppress(ImportError):  # what needs PyTorch, or an extra
                import_module(module.name)
    gc.freeze()  # or each fork's first collection would copy all of this memory


def _next_request(listener):
    """Returns only in a new process, with the files that the tests sent: a socket, and two for the output."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for those processes
    while files := socket.recv_fds(listener, 1, 3)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return files
        for file in files:
            os.close(file)
    os._exit(0)


def _fork_and_report(tests):
    """Returns only in a new process. This one tells the tests its ID, and then its exit status."""
    if pid := os.fork():
        with suppress(BrokenPipeError):
            tests.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    tests.sendall(b"%16d" % os.getpid())  # only now is there a group to signal


def _main():
    _import_everything()
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        connection, stdout, stderr = _next_request(listener)
    with socket.socket(fileno=connection) as tests:
        with tests.makefile() as request:
            sys.argv[1:], folder, environment = json.load(request)
        _fork_and_report(tests)
    for file, number in (stdout, 1), (stderr, 2):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_module(PACKAGE, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
