"""Compare with the values that the organisers' programs gave for real label maps."""

import csv

import nibabel
import numpy as np
import pytest

from brats_lightning.metrics.scores import score_case
from brats_lightning.presets.rules import get_rules
from brats_lightning.presets.tasks import PRESETS

ADULT_VALUES = {1: "necrosis", 2: "oedema", 3: "enhancing", 4: "cavity"}
COHORTS = {
    "GLI": (PRESETS["gli-post"], ADULT_VALUES),
    "MET": (PRESETS["met"], ADULT_VALUES),
    "PED": (PRESETS["ped"], {1: "enhancing", 2: "necrosis", 3: "cyst", 4: "oedema"}),
    "MEN-RT": (PRESETS["men-rt"], {1: "target"}),
}
COLUMNS_2024 = {name: name for name in ("lesion_dice", "lesion_hd95", "lesion_tp", "lesion_fp", "lesion_fn")}
# Our column, and the reference file's.
COLUMNS = {
    2024: COLUMNS_2024,
    2025: COLUMNS_2024 | {"lesion_nsd": "lesion_nsd10", "lesion_nsd05": "lesion_nsd05"},
    2026: {f"lesion_{name}": f"ev_lesion_{name}" for name in ("dice", "nsd", "hd95")}
    | {f"lesion_{name}": f"ev_{name}" for name in ("tp", "fp", "fn", "f1")},
}
SIZE_CLASS_COLUMNS = {
    f"{size}_lesion_{name}": f"ev_{size}_{name}" for size in ("large", "small") for name in ("tp", "fn", "f1")
}


def score_directory(directory, task, file_values, rules, target_suffix=""):
    """The reference rows, each with our row for the same case and region."""
    lookup = np.zeros(5, np.uint8)
    lookup[list(file_values)] = [task.get_label(name) for name in file_values.values()]
    expected_rows = list(csv.DictReader((directory / "expected.csv").read_text().splitlines()))
    rows = {}
    for case in {row["case"] for row in expected_rows}:
        paths = directory / "predicted" / f"{case}.nii.gz", directory / "truth" / f"{case}{target_suffix}.nii.gz"
        images = [nibabel.load(path) for path in paths]
        labels = [lookup[np.asarray(image.dataobj).astype(np.uint8)] for image in images]
        for row in score_case(case, *labels, images[0].header.get_zooms(), task, rules):
            rows[case, row["region"]] = row
    assert len(rows) == len(expected_rows) > 0
    return [(rows[expected["case"], expected["region"]], expected) for expected in expected_rows]


def assert_columns_match(row_pairs, columns):
    actual, expected = {}, {}
    for row, expected_row in row_pairs:
        for name, reference_name in columns.items():
            key = row["case"], row["region"], name
            actual[key], expected[key] = row[name], float(expected_row[reference_name])
    assert actual == pytest.approx(expected, abs=1e-4, rel=0, nan_ok=True)


def test_the_2023_rules_give_all_240_values(real):
    file_values = {1: "necrosis", 2: "oedema", 4: "enhancing"}
    row_pairs = score_directory(real / "pairs", PRESETS["gli"], file_values, get_rules("GLI", 2023), "_seg")
    names = list(row_pairs[0][1])[2:]
    assert len(row_pairs) * len(names) == 240
    assert list(row_pairs[0][0])[2:10] == names
    assert_columns_match(row_pairs, {name: name for name in names})


@pytest.mark.parametrize("year", COLUMNS)
@pytest.mark.parametrize("cohort", COHORTS)
def test_lesion_scores_equal_the_organisers(real, cohort, year):
    row_pairs = score_directory(real / "pairs2024" / cohort, *COHORTS[cohort], get_rules(cohort, year))
    columns = COLUMNS[year]
    if (cohort, year) == ("MET", 2024):
        row_pairs = [pair for pair in row_pairs if pair[0]["region"] != "RC"]  # It was first scored in 2025.
        columns = columns | {"lesion_hd95": "lesion_hd95_2024"}
    if (cohort, year) == ("MET", 2026):
        columns = columns | SIZE_CLASS_COLUMNS
    assert_columns_match(row_pairs, columns)


def test_nsd_equals_the_organisers_on_an_anisotropic_grid(real):
    row_pairs = score_directory(real / "pairs2024" / "MET", *COHORTS["MET"], get_rules("MET", 2025))
    # The reference is computed after small predicted groups are deleted, and this case has none.
    row_pairs = [pair for pair in row_pairs if pair[0]["case"] == "BraTS-MET-01325-000"]
    assert len(row_pairs) == 4
    assert_columns_match(row_pairs, {"dice": "legacy_dice", "nsd": "legacy_nsd10"})
