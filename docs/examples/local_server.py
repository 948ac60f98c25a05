"""A tokenkeep for the length of one script."""

import os
import secrets
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory

from tokenkeep.client import Client


@contextmanager
def local_server(model):
    """Runs `tokenkeep serve` on a free port, with a temporary store, and yields a client of it."""
    key = secrets.token_hex()
    command = [sys.executable, "-m", "tokenkeep_frontend", "serve", "--model", model, "--port", "0"]
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        environment = os.environ | {"TOKENKEEP_EPISODES": f"{folder}/episodes.db", "TOKENKEEP_TRAINER_KEY": key}
        with Popen(command, stdout=PIPE, stderr=log, env=environment, text=True) as server:
            try:
                banner = next((line for line in server.stdout if line.startswith("Serving")), None)
                if not banner:
                    sys.exit(Path(log.name).read_text())
                with Client(banner.split()[1], key) as client:
                    yield client
            finally:
                server.terminate()
