"""Keeps a number of worker processes alive."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

log = logging.getLogger("tokenkeep")


def supervise(work: Callable[[int], None], count: int, on_stop: Callable[[], None]) -> None:
    """Run `work` in `count` processes, each with its worker's number, and replace any that dies.

    On SIGTERM or SIGINT, ask them all to finish and wait until they have.
    """
    signals: list[int] = []
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda number, _frame: signals.append(number))

    def start(number: int) -> BaseProcess:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(number,))
        worker.start()
        return worker

    workers = [start(number) for number in range(count)]
    while not signals:
        for index, worker in enumerate(workers):
            if not worker.is_alive() and not signals:
                log.error("Worker %s ended with status %s, and is replaced", worker.pid, worker.exitcode)
                workers[index] = start(index)
        time.sleep(0.2)
    on_stop()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()
