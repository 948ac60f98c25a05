"""Several workers, each with a local engine of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support import models
from support.pausing import code_of, versions_of
from support.processes import KEEP_ALL, eventually, serving
from support.stores import sql


def test_each_worker_of_a_local_engine_loads_and_so_does_one_that_replaces_it(tmp_path):
    store = tmp_path / "store"
    weights = models.add_weights(models.byte_level(tmp_path))
    with serving("--model", weights, "--episodes", store, "--workers", 2) as server:
        server.http.headers["connection"] = "close"  # so that any worker may take the next request

        def versions():
            with ThreadPoolExecutor(4) as pool:
                choices = pool.map(lambda _: server.choice(max_tokens=1, **KEEP_ALL), range(24))
            return {versions_of(choice["tokenkeep"])[0][0] for choice in choices}

        def update(version, path):
            return server.post("/update_weights_from_disk", model_path=str(path), weight_version=version)

        def workers():
            return len(sql(store, "SELECT id FROM workers"))

        eventually(lambda: workers() == 2)
        assert update("1", weights).is_success and versions() == {"1"}
        assert code_of(update("2", tmp_path / "missing")) == (400, "weights_not_loaded")
        with open(f"/proc/{server.process.pid}/task/{server.process.pid}/children") as children:
            os.kill(int(children.read().split()[-1]), signal.SIGKILL)
        eventually(lambda: workers() == 3, 120)
        assert versions() == {"1"}
