"""Files in each real layout, written with nibabel alone, and ways to run the command."""

import atexit
import contextlib
import csv
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch

from brats_lightning.datasets.phantoms import create_phantom
from tests.tools import fork_server

REPO = Path(__file__).parents[1]
TINY = REPO / "tests" / "tiny.yaml"
BRATS = [sys.executable, "-m", "brats_lightning"]
SHAPE = (30, 34, 26)
LPS = np.array([[-1.0, 0, 0, 12], [0, -1, 0, 20], [0, 0, 1, -7], [0, 0, 0, 1]])

# From the challenge's own descriptions: the values of background, oedema, necrosis and enhancing tumour.
OLD, NEW, MSD, PED = (0, 2, 1, 4), (0, 2, 1, 3), (0, 1, 2, 3), (0, 4, 2, 1)
OLD_NAMES = ("_t1", "_t1ce", "_t2", "_flair", "_seg")
NEW_NAMES = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")

# A multiprocessing child clears atexit. Were that the only reference, the child would delete the fork server's socket.
_PROCESS_RESOURCES = contextlib.ExitStack()
atexit.register(_PROCESS_RESOURCES.close)


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str

    def assert_success(self):
        assert self.code == 0, self.err
        return self

    def assert_error(self, *words):
        assert self.code == 1, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err, self.err


@contextlib.contextmanager
def start_fork_server(prefix=()):
    """Yields a command that works like `python`, but starts with torch and Lightning imported."""
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ}
    options = {"env": environment | {"OMP_NUM_THREADS": "1"}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryDirectory() as directory:
        socket_path = Path(directory, "socket")
        with subprocess.Popen(
            [*prefix, sys.executable, fork_server.__file__, "serve", socket_path], **options
        ) as server:
            assert server.stdout.readline() == b"ready\n"
            yield fork_server.get_client_command(socket_path)


@functools.cache
def get_forked_python():
    """The command of a fork server that lasts as long as this process."""
    return _PROCESS_RESOURCES.enter_context(start_fork_server())


def get_forked_brats():
    return [*get_forked_python(), *BRATS[1:]]


def run_process(*args, prefix=None, **options):
    """By default, `brats` in a forked process. With `prefix=BRATS`, it starts in a new interpreter."""
    command = [*(get_forked_brats() if prefix is None else prefix), *map(str, args)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def use_class(option, class_path, **init_args):
    return [option, json.dumps({"class_path": class_path, "init_args": init_args}, default=str)]


def add_callback(class_path, **init_args):
    return use_class("--trainer.callbacks+", class_path, **init_args)


def trigger_at_step(step, event):
    return add_callback("tests.plugins.TriggerAtStep", step=step, event=event)


def save(path, voxels, affine=LPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


def load(path):
    return np.asanyarray(nib.load(path).dataobj)


def write_case(
    directory, case, seed=0, numbering=OLD, names=OLD_NAMES, ending=".nii.gz", labelled=True, arrays=None, affine=LPS
):
    image, labels = arrays or create_phantom(seed, SHAPE)
    volumes = [*image, np.array(numbering, np.uint8)[labels]][: 4 + labelled]
    return [
        save(directory / case / f"{case}{name}{ending}", v, affine) for name, v in zip(names, volumes, strict=False)
    ]


def write_decathlon(directory, cases):
    """`cases` maps ids to (image, labels)."""
    for case, (image, labels) in cases.items():
        save(directory / "imagesTr" / f"{case}.nii.gz", np.stack([image[3], image[0], image[1], image[2]], axis=-1))
        save(directory / "labelsTr" / f"{case}.nii.gz", np.array(MSD, np.uint8)[labels])
        (directory / "imagesTr" / f"._{case}.nii.gz").write_bytes(b"resource fork")
    (directory / "dataset.json").write_text(
        '{"modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}, "labels": {"0": "background", '
        '"1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}}'
    )


def write_manifest(path, cases, **columns):
    """`cases` maps ids to what `write_case` returned."""
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["case", "t1", "t1ce", "t2", "flair", "label", *columns])
        for index, (case, files) in enumerate(cases.items()):
            names = [os.path.relpath(file, path.parent) for file in files] + [""] * (5 - len(files))
            writer.writerow([case, *names, *(values[index] for values in columns.values())])
    return path


def read_csv_rows(path):
    with Path(path).open(newline="") as stream:
        return list(csv.DictReader(stream))


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def weights(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]


def assert_same_run(run, uninterrupted):
    for name in ("last", "best"):
        torch.testing.assert_close(weights(run, name), weights(uninterrupted, name), rtol=0, atol=0)
    curves = [
        [(r["epoch"], r["step"], r["train/loss"], r["val/dice"]) for r in read_csv_rows(p / "metrics.csv")]
        for p in (run, uninterrupted)
    ]
    assert curves[0] == curves[1]
    assert read_csv_rows(run / "scores" / "test.csv") == read_csv_rows(uninterrupted / "scores" / "test.csv")
