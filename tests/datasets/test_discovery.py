import json
import shutil

import numpy as np
import pytest

from brats_lightning import check
from brats_lightning.datasets.discovery import discover_cases
from brats_lightning.datasets.editions import parse_case_id
from brats_lightning.datasets.volume import VolumeFormat, read_case
from tests.helpers import (
    MSD,
    NEW,
    NEW_NAMES,
    OLD,
    OLD_NAMES,
    PED,
    read_csv_rows,
    save,
    write_case,
    write_decathlon,
    write_manifest,
)


def create_constant_case():
    """Channels that are constant at 10, 20, 30 and 40, with 100 voxels of oedema, 20 of necrosis and 5 enhancing."""
    image = np.ones((4, 8, 9, 10), np.int16) * np.array([10, 20, 30, 40], np.int16)[:, None, None, None]
    labels = np.zeros(8 * 9 * 10, np.uint8)
    labels[:125] = [1] * 100 + [2] * 20 + [3] * 5
    return image, labels.reshape(8, 9, 10)


def assert_reads_constant_case(root, expected, **options):
    result = discover_cases([root], **options)
    assert not result.errors
    (case,) = result.cases
    metadata = read_case(case, VolumeFormat.for_cases([case])).metadata
    assert [scan.mean for scan in metadata.intensities] == [10, 20, 30, 40]
    assert [metadata.region_voxel_counts[name] for name in ("WT", "TC", "ET")] == [125, 25, 5]
    assert case.edition.name == expected


@pytest.mark.parametrize("ending", [".nii.gz", ".nii"])
@pytest.mark.parametrize(
    ("case", "names", "numbering", "edition"),
    [
        ("Brats17_2013_2_1", OLD_NAMES, OLD, "2017"),
        ("Brats18_TCIA01_231_1", OLD_NAMES, OLD, "2018"),
        ("BraTS19_CBICA_BLJ_1", OLD_NAMES, OLD, "2019"),
        ("BraTS20_Training_001", OLD_NAMES, OLD, "2020"),
        ("BraTS2021_00002", OLD_NAMES, OLD, "2021"),
        ("BraTS-GLI-00002-000", NEW_NAMES, NEW, "2023"),
        ("BraTS-SSA-00002-000", NEW_NAMES, NEW, "ssa"),
        ("BraTS-MEN-00002-000", NEW_NAMES, NEW, "2023-men"),
        ("BraTS-MET-00002-000", NEW_NAMES, NEW, "met"),
        ("BraTS-GLI-00002-100", NEW_NAMES, NEW, "2024"),
        ("BraTS-PED-00002-000", NEW_NAMES, PED, "2024-ped"),
    ],
)
def test_every_edition_gives_one_order_and_the_same_regions(tmp_path, case, names, numbering, edition, ending):
    write_case(tmp_path / "a" / "a" / "HGG", case, 0, numbering, names, ending, arrays=create_constant_case())
    for stray in ("name_mapping.csv", f"._{case}{names[0]}{ending}", "atlas.nii.gz", "dataset.json"):
        (tmp_path / "a" / "a" / "HGG" / case / stray).write_text("stray")
    assert_reads_constant_case(tmp_path, edition)


def test_decathlon(tmp_path):
    write_decathlon(tmp_path / "Task01", {"BRATS_001": create_constant_case()})
    assert_reads_constant_case(tmp_path, "msd")


@pytest.mark.parametrize(
    ("labels", "numbering", "edition"),
    [
        ({"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}, MSD, "msd"),
        ({"background": 0, "enhancing_tumor": 3, "whole_tumor": [1, 2, 3], "tumor_core": [1, 3]}, NEW, "2023"),
        ({"background": 0, "necrotic tumor core": 1, "edema": 2, "ET": 3}, NEW, "2023"),
        ({"background": 0, "ET": 1, "NCR": 3, "ED": 2}, (0, 2, 3, 1), "dataset.json"),
    ],
)
def test_nnunet_raw_follows_its_description_not_the_case_names(tmp_path, labels, numbering, edition):
    image, target = create_constant_case()
    for index, channel in enumerate([2, 3, 0, 1]):
        save(tmp_path / "imagesTr" / f"BraTS2021_00002_{index:04}.nii.gz", image[channel])
    save(tmp_path / "labelsTr" / "BraTS2021_00002.nii.gz", np.array(numbering, np.uint8)[target])
    channels = {"0": "T2", "1": "Flair", "2": "T1", "3": "T1ce"}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": channels, "labels": labels}))
    assert_reads_constant_case(tmp_path, edition)


def test_manifest_asks_for_the_scheme_and_lists_the_choices(tmp_path):
    manifest = write_manifest(
        tmp_path / "cases.csv", {"p 1": write_case(tmp_path, "x", numbering=NEW, arrays=create_constant_case())}
    )
    (error,) = discover_cases([manifest]).errors
    assert "--data.edition" in error.message
    assert "2024-ped" in error.message
    assert_reads_constant_case(manifest, "2023", edition="2023")


@pytest.mark.parametrize(
    "header",
    [
        "T1 pre-contrast,T1 post-contrast,T2-weighted,T2w FLAIR",
        "T1 (native),T1 + C,T2 path,FLAIR",
        "Pre-contrast T1,Contrast-enhanced T1,T2,T2-FLAIR",
        "T1 without contrast,T1 with Gadolinium,T2,FLAIR",
        "T1-weighted,CE-T1w,T2,FLAIR",
    ],
)
def test_manifest_columns_may_describe_their_modality(tmp_path, header):
    paths = write_case(tmp_path, "x", labelled=False)
    (tmp_path / "cases.csv").write_text(f"case,{header},ADC,age\nx,{','.join(map(str, paths))},adc.nii.gz,61\n")
    result = discover_cases([tmp_path / "cases.csv"])
    expected = dict(zip(("t1", "t1ce", "t2", "flair"), paths, strict=True))
    assert {name: scan.path for name, scan in result.cases[0].scans.items()} == expected
    assert "images that are not read, in adc." in result.notes[0]
    assert result.notes[1].endswith("uses: age.")


def test_ped_is_decided_for_the_whole_dataset_or_asked(tmp_path):
    write_case(tmp_path, "BraTS-PED-00001-000", 0, NEW, NEW_NAMES)
    assert "--data.edition" in discover_cases([tmp_path]).errors[0].message
    assert discover_cases([tmp_path], "2023-ped").cases[0].edition.name == "2023-ped"
    write_case(tmp_path, "BraTS-PED-00002-000", 1, PED, NEW_NAMES)
    assert [case.edition.name for case in discover_cases([tmp_path]).cases] == ["2024-ped"] * 2


def test_an_edition_for_one_root_does_not_affect_the_others(tmp_path):
    write_case(tmp_path / "old", "BraTS2021_00001", 0)
    write_case(tmp_path / "own", "patient7", 1, MSD)
    assert [case.edition.name for case in discover_cases([tmp_path / "old", tmp_path / "own"], "msd").cases] == [
        "2021",
        "msd",
    ]


def test_an_edition_may_correct_renumbered_labels_but_not_swap_them(tmp_path, brats):
    write_case(tmp_path / "renumbered", "BraTS2021_00001", 0, NEW, arrays=create_constant_case())
    assert_reads_constant_case(tmp_path / "renumbered", "2023", edition="2023")
    write_case(tmp_path / "new", "BraTS-GLI-00001-000", 0, NEW, NEW_NAMES)
    brats("check", tmp_path / "new", "--edition", "msd").assert_error("BraTS-GLI-00001-000", "other classes")


def test_the_2024_cavity_is_its_own_region_outside_the_tumour(tmp_path):
    write_case(tmp_path, "BraTS-GLI-00002-101", 0, (0, 4, 1, 3), NEW_NAMES, arrays=create_constant_case())
    assert check(tmp_path).cases[0].region_voxel_counts == {
        "WT": 25,
        "TC": 25,
        "ET": 5,
        "RC": 100,
        "NETC": 20,
        "SNFH": 0,
    }


def test_kaggle_quirks(tmp_path):
    files = write_case(tmp_path, "BraTS20_Training_355", ending=".nii")
    files[4].rename(files[4].with_name("W39_1998.09.19_Segm.nii"))
    write_case(tmp_path, "BraTS20_Validation_001", 1, ending=".nii", labelled=False)
    for file in write_case(tmp_path, "BraTS2021_00495", 2):
        shutil.copy(file, tmp_path)
    result = discover_cases([tmp_path])
    assert not result.errors
    assert {case.id: bool(case.label) for case in result.cases} == {
        "BraTS2021_00495": True,
        "BraTS20_Training_355": True,
        "BraTS20_Validation_001": False,
    }


def test_links_are_followed_and_loops_terminate(tmp_path, dataset):
    (tmp_path / "link").symlink_to(dataset)
    (tmp_path / "again").symlink_to(dataset)
    (tmp_path / "loop").symlink_to(tmp_path)
    result = discover_cases([tmp_path])
    assert (len(result.cases), result.errors) == (10, [])


def test_different_cases_with_one_name_are_refused(tmp_path):
    write_case(tmp_path / "a", "BraTS2021_00001", 0)
    write_case(tmp_path / "b", "BraTS2021_00001", 1)
    assert "both named BraTS2021_00001" in discover_cases([tmp_path]).errors[0].message


def test_men_rt_has_one_modality_and_one_region(tmp_path):
    image, labels = create_constant_case()
    save(tmp_path / "BraTS-MEN-RT-0001-1_t1c.nii.gz", image[1])
    save(tmp_path / "BraTS-MEN-RT-0001-1_gtv.nii.gz", (labels > 1).astype(np.uint8))
    (metadata,) = check(tmp_path, input_checks=False).cases
    assert (metadata.case.edition.name, list(metadata.case.scans)) == ("men-rt", ["t1ce"])
    assert metadata.region_voxel_counts == {"GTV": 25}


def test_names_across_2017_to_2019_follow_the_official_mapping(real):
    rows = read_csv_rows(real / "tables" / "BraTS2019_name_mapping.csv")
    patients = [
        {parse_case_id(row[f"BraTS_{year}_subject_ID"])[1] for year in (2017, 2018, 2019)} - {"NA"} for row in rows
    ]
    assert all(len(names) == 1 for names in patients)
    assert len(set.union(*patients)) == 335


@pytest.mark.slow
def test_every_real_case_is_read_with_no_options(real, brats):
    roots = [real / name for name in ("brats2018", "brats2020", "brats2021", "brats2023", "unlabelled")]
    cases = {case["id"]: case for case in json.loads(brats("check", *roots, "--json").assert_success().out)["cases"]}
    assert len(cases) == 23
    assert len({case["patient"] for case in cases.values()}) == 22
    old, new = cases["BraTS2021_00002"], cases["BraTS-GLI-00002-000"]
    assert (old["patient"], old["voxels"]) == (new["patient"], new["voxels"])
    assert old["voxels"]["ET"] > 0
