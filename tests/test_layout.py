"""Rules for the whole package. `make lint` checks the order of its layers."""

import re
import subprocess
import sys

import pytest

from brats_lightning.presets.tasks import MODALITY_SPELLINGS, PRESETS
from tests.helpers import REPO

PACKAGE = REPO / "brats_lightning"
TORCH_FREE_LAYERS = ["report", "runs", "metrics", "datasets", "imaging", "runtime", "presets", "task", "utils"]
# These work on tensors or devices, so no other module of those layers may import them at the top level.
TORCH_MODULES = {"metrics.metric", "metrics.paper2d", "runtime.cluster", "runtime.devices", "runtime.drivers"}
IMPORT_SCRIPT = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(f"brats_lightning.{name}")
    assert "torch" not in sys.modules, f"{name} imports torch"
"""

TASK_SPECIFIC_PATHS = ("presets/", "datasets/editions.py", "metrics/paper2d.py")
MODALITY_NAMES = {spelling for spellings in MODALITY_SPELLINGS.values() for spelling in spellings}
REGION_NAMES = {region.name for task in PRESETS.values() for region in task.regions}
# A citation and a licence, not the regions ET and CC.
UNRELATED_PHRASES = re.compile(r"\bet al\.|\bCC BY\b")


def list_modules(layer):
    paths = [path.relative_to(PACKAGE).with_suffix("") for path in sorted((PACKAGE / layer).rglob("*.py"))]
    return [layer, *(".".join(path.parts) for path in paths if path.name != "__init__")]


def find_names(names, text):
    """Whole words in any letter case. An underscore separates words, so `dice_wt` counts."""
    pattern = rf"(?<![a-z0-9])(?:{'|'.join(sorted(names))})(?![a-z0-9])"
    return re.findall(pattern, UNRELATED_PHRASES.sub("", text), re.IGNORECASE)


def test_importing_the_lower_layers_does_not_import_torch():
    modules = [name for layer in TORCH_FREE_LAYERS for name in list_modules(layer) if name not in TORCH_MODULES]
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, *modules], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("names", [MODALITY_NAMES, REGION_NAMES], ids=["modalities", "regions"])
def test_only_the_presets_name_modalities_and_regions(names):
    assert find_names(names, (PACKAGE / "presets" / "tasks.py").read_text())
    occurrences = [
        f"{path.relative_to(REPO)}:{line_number}: {name}"
        for path in sorted(PACKAGE.rglob("[!.]*"))
        if path.is_file() and "__pycache__" not in path.parts
        if not path.relative_to(PACKAGE).as_posix().startswith(TASK_SPECIFIC_PATHS)
        for line_number, line in enumerate(path.read_text().splitlines(), start=1)
        for name in find_names(names, line)
    ]
    assert not occurrences, "\n".join(occurrences)
