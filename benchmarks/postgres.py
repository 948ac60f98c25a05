"""Runs a real PostgreSQL on a free loopback port, in a temporary folder. The tests and the benchmarks share it."""

import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psycopg

_HOST = "127.0.0.1"
_USER = "tokenkeep"
_START_SECONDS = 120
# A shell runs the server, and ends it when `stop` sends a line. If this process dies, the pipe closes instead, and the
# shell removes the folder too.
_GUARD = """
folder=$1
shift
"$@" &
read -r line
kill -QUIT $!
wait
[ "$line" = stop ] || rm -rf "$folder"
"""


def is_installed() -> bool:
    return _programs() is not None


class Postgres:
    """A context manager. Keywords are the server's settings, as in `Postgres(fsync="off")`."""

    def __init__(self, **settings: str) -> None:
        programs = _programs()
        if programs is None:
            raise RuntimeError("PostgreSQL's server is not installed: initdb is not on PATH or in `pg_config --bindir`")
        with socket.create_server((_HOST, 0)) as listener:
            self.port: int = listener.getsockname()[1]
        self.password = secrets.token_hex(12)
        self._programs = programs
        self._settings = {"listen_addresses": _HOST, "port": str(self.port), "unix_socket_directories": "", **settings}
        self._guard: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="tokenkeep-postgres-"))
        try:
            self._initialize()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    @property
    def pid(self) -> int:
        """The server's first process, which is the parent of its others."""
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{_USER}:{self.password}@{_HOST}:{self.port}/{database}"

    def new_database(self) -> str:
        """Makes an empty database, and gives its URL."""
        name = f"db_{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def start(self) -> None:
        """Returns once the server takes connections. Does nothing if it is running."""
        if self._guard is not None:
            return
        server = [str(self._programs / "postgres"), "-D", "data"]
        server += [f"--{name}={value}" for name, value in self._settings.items()]
        self._guard = self._spawn("sh", "-c", _GUARD, "sh", str(self._folder), *server)
        deadline = time.monotonic() + _START_SECONDS
        while not self._answers():
            if time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{self.log()}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Ends the server as a crash would: connections break, and the next start recovers from the write-ahead log."""
        if self._guard is not None:
            self._guard.communicate(b"stop\n")
            self._guard = None

    def _initialize(self) -> None:
        (self._folder / "password").write_text(self.password)
        if account := _account():
            for path in (self._folder, self._folder / "password"):
                os.chown(path, account.pw_uid, account.pw_gid)
        flags = ["--username", _USER, "--pwfile", "password", "--auth", "scram-sha-256", "--encoding", "UTF8"]
        initdb = self._spawn(str(self._programs / "initdb"), *flags, "--no-locale", "--no-sync", "data")
        initdb.communicate()
        if initdb.returncode:
            raise RuntimeError(f"initdb failed:\n{self.log()}")

    def _spawn(self, *command: str) -> subprocess.Popen[bytes]:
        account = _account()
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self._folder,
                env={"PATH": os.environ.get("PATH", os.defpath)},  # PGDATA and the like would name another cluster
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so the guard outlives a signal to this process's group
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )

    def _answers(self) -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=10):
            return True
        return False


def _account() -> pwd.struct_passwd | None:
    """The user to run the server as, if not the present one. PostgreSQL refuses to run as root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def _programs() -> Path | None:
    """The folder of the server's programs. Debian keeps it off PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    if shutil.which("pg_config"):
        folder = Path(
            subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True, check=False).stdout.strip()
        )
        if (folder / "initdb").exists():
            return folder
    return None
