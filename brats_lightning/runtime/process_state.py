"""Process-wide state that our commands and their libraries change, and that a caller from Python gets back."""

import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_IGNORED_WARNINGS = (
    r"The `srun` command is available",  # We choose the launcher.
    r"It is recommended to use `self.log\(.*sync_dist",  # The metric has already summed over ranks.
    r".*LeafSpec.* is deprecated",
    r"You're resuming from a checkpoint that ended before",  # We start the next epoch.
    r"Grad strides do not match bucket view",  # They differ only along a 1x1x1 kernel's axes, where it means nothing.
    r"GPU available but not used",
    r"The number of training batches",
)


@contextmanager
def quiet_loggers(*names: str, level: int = logging.WARNING) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in levels:
            logger.setLevel(level)
        yield
    finally:
        for logger, previous_level in levels.items():
            logger.setLevel(previous_level)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide the messages that users can't act on."""
    with quiet_loggers("lightning.pytorch", "lightning.fabric"), warnings.catch_warnings():
        for message in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning|brats_lightning.commands")
        yield


@contextmanager
def restore_process_state() -> Iterator[None]:
    """Undo changes to the environment, the import path, the random generators and torch's backend flags."""
    import torch

    environment, import_path = os.environ.copy(), sys.path.copy()
    generator_states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    is_deterministic, is_benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.path[:] = import_path
        random.setstate(generator_states[0])
        np.random.set_state(generator_states[1])
        torch.set_rng_state(generator_states[2])
        torch.backends.cudnn.benchmark = is_benchmark
        # Setting it imports Inductor, which takes seconds.
        if (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()) != (
            is_deterministic,
            warns_only,
        ):
            torch.use_deterministic_algorithms(is_deterministic, warn_only=warns_only)
