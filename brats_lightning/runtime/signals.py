"""Requests to stop. A handler only takes note: saving inside one deadlocks ranks that are a step apart."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
received_signals: set[int] = set()


def install_handlers(*numbers: int) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            signal.signal(number, lambda number, _: received_signals.add(number))


def listen_during_startup() -> None:
    """SLURM's warning, or its pre-emption, would kill a job that is still starting instead of requeueing it."""
    install_handlers(*STOP_SIGNALS[0 if "SLURM_JOB_ID" in os.environ else 1 :])


@contextmanager
def listen_for_stop_signals() -> Iterator[None]:
    """Listen from the start. Afterwards, the handlers are as they were."""
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    listen_during_startup()
    try:
        yield
    finally:
        received_signals.clear()
        if threading.current_thread() is threading.main_thread():
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
