import json
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from brats_lightning import BratsError, check
from brats_lightning.datasets.case import Case
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.datasets.splits import draw_split, read_split
from brats_lightning.training.data.datamodule import BratsDataModule
from tests.helpers import LPS, NEW, NEW_NAMES, SHAPE, save, write_case, write_decathlon, write_manifest


def create_cohort(hgg_count, lgg_count, scan_count=1):
    grades = ["HGG"] * hgg_count + ["LGG"] * lgg_count
    cases = [
        Case(f"{n}-{scan}", str(n), {}, grade=grade) for n, grade in enumerate(grades) for scan in range(scan_count)
    ]
    return cases, {case.id: case.patient for case in cases}


def test_shares_hold_in_each_grade_and_follow_the_seed():
    cases, patients = create_cohort(210, 70)
    split = draw_split(cases, patients, (0.8, 0.1, 0.1), seed=0)
    counts = Counter((case.grade, split[case.id]) for case in cases)
    assert [counts[grade, subset] for grade in ("HGG", "LGG") for subset in ("val", "test")] == [21, 21, 7, 7]
    assert split == draw_split(cases[::-1], patients, (0.8, 0.1, 0.1), seed=0)
    assert split != draw_split(cases, patients, (0.8, 0.1, 0.1), seed=1)


@given(st.integers(6, 40), st.integers(0, 20), st.integers(2, 5), st.integers(0, 1000))
def test_folds_test_each_patient_once_and_keep_time_points_together(hgg_count, lgg_count, folds, seed):
    cases, patients = create_cohort(hgg_count, lgg_count, scan_count=2)
    tested = Counter()
    for fold in range(folds):
        split = draw_split(cases, patients, (0.8, 0.1, 0.1), seed, fold, folds)
        assert set(split.values()) == {"train", "val", "test"}
        assert all(split[f"{patient}-0"] == split[f"{patient}-1"] for patient in patients.values())
        tested.update(case for case in split if split[case] == "test")
    assert tested == Counter(patients.keys())
    assert set(draw_split(cases, patients, (0.8, 0.1, 0.1), seed, "all", folds).values()) == {"train", "val"}


def test_a_scan_is_one_patient_under_any_name_scale_crop_or_orientation(tmp_path):
    image, labels = create_phantom(0, SHAPE)
    write_case(tmp_path, "BraTS2021_00001", arrays=(image, labels))
    write_decathlon(tmp_path / "msd", {"BRATS_007": (image * np.float32(3.7), labels)})
    padding = [(9, 0), (0, 5), (3, 0)]
    write_case(tmp_path, "BraTS20_Training_003", arrays=(np.pad(image, [(0, 0), *padding]), np.pad(labels, padding)))
    for path in write_case(tmp_path, "BraTS-GLI-00040-000", 0, NEW, NEW_NAMES):
        nib.save(nib.as_closest_canonical(nib.Nifti1Image(np.asarray(nib.load(path).dataobj), LPS)), path)
    write_case(tmp_path, "BraTS-GLI-00040-001", 1, NEW, NEW_NAMES)  # Another scan, of the same person.
    write_case(tmp_path, "BraTS2021_00002", 2)
    patient_of = check(tmp_path).patient_of
    assert sorted(Counter(patient_of.values()).values()) == [1, 5]
    assert patient_of["BraTS2021_00002"] != patient_of["BraTS2021_00001"]


@pytest.mark.slow
def test_a_real_scan_is_recognised_after_another_skull_stripping(tmp_path, real):
    source = real / "brats2021" / "BraTS2021_00002"
    brain_mask = ndimage.binary_erosion(np.asarray(nib.load(source / "BraTS2021_00002_t1.nii.gz").dataobj) != 0)
    for path in source.glob("*_[tf]*"):
        image = nib.load(path)
        save(tmp_path / path.name.replace("00002", "00777"), np.asarray(image.dataobj) * brain_mask, image.affine)
    assert len(set(check(source, tmp_path).patient_of.values())) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("BraTS2021_00000,train\nBraTS2021_00001,val\nBraTS2021_00777,test", "one patient in"),
        ("BraTS2021_00000,train\nBraTS2021_00001,val\nBraTS2021_99999,test", "no such labelled case"),
        ("BraTS2021_00000,train\nBraTS2021_00001,test", "no val"),
        ("BraTS2021_00000,train\nBraTS2021_00000,val", "line 3"),
        ("BraTS2021_00000,train\nBraTS2021_00001,holdout", "'holdout'"),
    ],
)
def test_invalid_split_files_are_refused(tmp_path, dataset, rows, message):
    write_case(tmp_path / "copy", "BraTS2021_00777", seed=0)
    (tmp_path / "split.csv").write_text(f"case,subset\n{rows}\n")
    with pytest.raises(BratsError, match=message):
        BratsDataModule([dataset, tmp_path / "copy"], split=tmp_path / "split.csv").load()


SPREADSHEETS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "excel": lambda text: "\ufeffsep=;\r\n" + text.replace(",", ";").replace("\n", "\r\n"),
    "title": lambda text: "Our cases, March\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "spaces": lambda text: text.replace(",", " , "),
    "capitals": lambda text: text.split("\n", 1)[0].upper() + "\n" + text.split("\n", 1)[1],
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("variant", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_tables_as_spreadsheets_save_them(tmp_path, variant):
    (tmp_path / "split.csv").write_bytes(variant("case,subset\n007,Train\nb,validation\n").encode())
    assert read_split(tmp_path / "split.csv") == {"007": "train", "b": "val"}
    files = write_case(tmp_path, "x")
    manifest = write_manifest(tmp_path / "cases.csv", {"007": files}, patient=["Zoë"])
    manifest.write_bytes(variant(manifest.read_text()).encode())
    (case,) = discover_cases([manifest], "2021").cases
    assert (case.id, case.patient, set(case.files)) == ("007", "Zoë", set(files))


def test_a_manifest_gives_subsets_and_its_patients_are_enforced(tmp_path):
    cases = {name: write_case(tmp_path / "scans", name, seed) for seed, name in enumerate("abc")}
    subsets = ["train", "val", "test"]
    data = BratsDataModule(write_manifest(tmp_path / "m.csv", cases, patient="pqr", subset=subsets), edition=2021)
    data.load()
    assert [row["subset"] for row in data.get_split_rows()] == subsets
    write_manifest(tmp_path / "m.csv", cases, patient="pqP", subset=subsets)
    with pytest.raises(BratsError, match="one patient"):
        data.load()


def test_a_manifest_cannot_name_a_case_outside_the_output(tmp_path):
    manifest = write_manifest(tmp_path / "m.csv", {"../up": write_case(tmp_path, "x")})
    assert "line 2" in discover_cases([manifest], "2021").errors[0].message


def test_a_patients_accents_and_a_float_edition_are_read_as_meant(brats, tmp_path):
    cases = {f"study{seed}": write_case(tmp_path, f"study{seed}", seed) for seed in range(2)}
    patients = ["M\u00fcller", "Mu\u0308ller"]
    manifest = write_manifest(tmp_path / "cases.csv", cases, patient=patients, edition=["2021.0", "2021"])
    checked_cases = json.loads(brats("check", manifest, "--json").assert_success().out)["cases"]
    assert [(case["patient"], case["edition"]) for case in checked_cases] == [(patients[0], "2021")] * 2
