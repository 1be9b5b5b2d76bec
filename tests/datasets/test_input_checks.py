import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from benchmarks.input_checks import (
    add_skull,
    crop_scans,
    find_cases,
    iter_shifts,
    measure_case,
    read_scans,
    shift_subvoxel,
    thicken_slices,
)
from brats_lightning.datasets.input_checks import check_case, check_dataset, check_prediction
from brats_lightning.datasets.phantoms import create_phantom
from brats_lightning.datasets.statistics import aggregate_statistics, compute_statistics
from brats_lightning.presets.statistics import GLIOMA_STATISTICS, GLIOMA_STATISTICS_WITH_SKULL
from brats_lightning.presets.tasks import GLIOMA
from brats_lightning.utils.errors import DataError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PATHS = {name: Path(f"case/{name}.nii.gz") for name in GLIOMA.modalities}


def create_scans(seed, shape=(45, 53, 39)):
    return dict(zip(GLIOMA.modalities, create_phantom(seed, shape)[0], strict=True))


def swap_scans(scans, first, second):
    return scans | {first: scans[second], second: scans[first]}


def find_error(scans, reference, used=None):
    try:
        check_case(measure_case(scans), {name: Path(f"case/{name}.nii.gz") for name in used or scans}, reference)
    except DataError as error:
        return error
    return None


def assert_error(error, modalities, *fragments):
    assert error is not None
    assert error.path in [PATHS[name] for name in modalities.split()]
    assert all(fragment in str(error) for fragment in fragments), error


@pytest.fixture(scope="module")
def cases():
    return [measure_case(create_scans(seed)) for seed in range(8)]


@pytest.fixture(scope="module")
def heads():
    return [measure_case(add_skull(create_scans(seed))) for seed in range(5)]


@pytest.fixture(scope="module")
def reference(cases):
    return aggregate_statistics(cases)


@pytest.fixture(scope="module")
def scans():
    return create_scans(100)


@pytest.fixture(scope="module")
def real_scans(real):
    return crop_scans(read_scans(find_cases(real)["BraTS20_Training_001"]), margin=15)


def test_statistics_are_plain_values(scans, reference):
    statistics = measure_case(scans | {"t2": np.roll(scans["t2"], 6, axis=0)})
    assert statistics["misalignments"]
    for values in (statistics, reference, GLIOMA_STATISTICS):
        assert repr(json.loads(json.dumps(values, allow_nan=False))) == repr(values)
    assert GLIOMA_STATISTICS.keys() == reference.keys()


def test_foreground_volume_follows_the_voxel_size(scans):
    statistics = compute_statistics(crop_scans(scans), 2.0)
    assert statistics["foreground_ml"] == pytest.approx(np.count_nonzero(scans["t1"]) * 8 / 1000, rel=0.02)


@pytest.mark.parametrize(("shape", "count"), [((20, 22, 18), 100), ((45, 53, 39), 20), ((80, 96, 72), 3)])
def test_phantoms_are_accepted(cases, shape, count):
    statistics = [measure_case(create_scans(seed, shape)) for seed in range(100, 100 + count)]
    references = [GLIOMA_STATISTICS, *map(aggregate_statistics, (cases, cases[:1], statistics[:1], statistics))]
    for case, reference in itertools.product(statistics, references):
        check_case(case, PATHS, reference)
    assert check_dataset(statistics, [PATHS] * count, [False] * count) == [None] * count


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 9, 10), (40, 40, 1), (30, 30, 30)])
@pytest.mark.parametrize("value", [0, 5])
def test_constant_volumes_are_accepted(reference, shape, value):
    statistics = compute_statistics(dict.fromkeys(PATHS, np.full(shape, value)), 1.0)
    assert statistics["foreground_ml"] == pytest.approx(np.prod(shape) * bool(value) / 1000, rel=0.01)
    for other in (reference, GLIOMA_STATISTICS, aggregate_statistics([statistics])):
        check_case(statistics, PATHS, other)


@pytest.mark.parametrize("names", list(itertools.combinations(PATHS, 2)))
def test_swap_names_both_files(scans, reference, names):
    error = find_error(swap_scans(scans, *names), reference)
    assert_error(error, " ".join(names), "swapped", *(PATHS[name].name for name in names))


def test_swap_is_found_among_many_modalities():
    def create_many_scans(seed):
        scans = create_scans(seed)
        return scans | {f"{name}_ratio": scans[name] / (scans["flair"] + 100.0) for name in ("t1ce", "t2")}

    reference = aggregate_statistics([measure_case(create_many_scans(seed)) for seed in range(5)])
    assert find_error(create_many_scans(9), reference) is None
    assert_error(find_error(swap_scans(create_many_scans(9), "t1", "t2"), reference), "t1", "looks like t2")


@pytest.mark.parametrize("transform", [np.copy, lambda scan: scan * 0.3, np.sqrt])
def test_copy_names_both_files(scans, reference, transform):
    assert_error(find_error(scans | {"t2": transform(scans["t1"])}, reference), "t2", "same scan as t1.nii.gz")


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("keeps_mask", [False, True])
def test_shift_names_the_moved_file(scans, reference, name, keeps_mask):
    padded = {modality: np.pad(scan, 8) for modality, scan in scans.items()}
    shifted = ndimage.shift(padded[name], (6, 0, -8), order=0) * ((padded[name] != 0) | (not keeps_mask))
    assert_error(find_error(padded | {name: shifted}, reference), name, "shifted by about 10 mm")


@pytest.mark.parametrize(
    ("axis", "direction"), [(0, "inferior-superior"), (1, "anterior-posterior"), (2, "left-right")]
)
def test_mirroring_names_the_file_and_axis(reference, axis, direction):
    scans = create_scans(104)  # Its tumour is off centre. The rest of a phantom is nearly symmetric.
    assert_error(find_error(scans | {"t2": np.flip(scans["t2"], axis)}, reference), "t2", f"mirrored {direction}")


def test_faults_in_unused_modalities_are_ignored(scans, reference):
    for faulty in (swap_scans(scans, "t1", "t2"), scans | {"t1": scans["flair"]}, scans | {"t1": scans["t1"][::-1]}):
        assert find_error(faulty, reference, used=["t1ce", "flair"]) is None
        assert_error(find_error(faulty, reference, used=["t1"]), "t1")


def test_skull_must_match_the_training_cases(scans, cases, heads, reference):
    head, mixed = add_skull(scans), aggregate_statistics(cases + heads)
    assert_error(find_error(head, reference), "t1", "includes the skull", "flair.nii.gz", "`brain_mask`")
    assert_error(find_error(scans, aggregate_statistics(heads)), "t1", "trained only on scans with a skull")
    assert find_error(head, aggregate_statistics(heads)) is None
    assert find_error(head, mixed) is None
    assert find_error(scans, mixed) is None


def test_aggregates_tolerate_bad_and_incomplete_cases(scans, cases, heads):
    others = [measure_case(swap_scans(scans, "t1", "t2")), measure_case({"flair": scans["flair"]}), heads[0]]
    reference = aggregate_statistics(cases + others)
    assert reference["case_counts"] == {"t1": 10, "t1ce": 10, "t2": 10, "flair": 11}
    assert find_error(scans, reference) is None
    assert_error(find_error(add_skull(scans), reference), "t1", "skull")
    assert_error(find_error(swap_scans(scans, "t1", "t2"), reference), "t1", "swapped")


def test_dataset_check_finds_only_the_faulty_cases(scans, cases, heads):
    statistics = [*cases, measure_case(swap_scans(scans, "t1", "t1ce")), *heads[:2]]
    *others, swapped, unexpected, allowed = check_dataset(statistics, [PATHS] * 11, [False] * 10 + [True])
    assert [*others, allowed] == [None] * 9
    assert_error(swapped, "t1", "swapped")
    assert_error(unexpected, "t1", "skull")
    assert check_dataset(cases + heads, [PATHS] * 13, [False] * 13) == [None] * 13


def test_impossible_prediction_is_refused():
    check_prediction(0.45, PATHS["t1"], 0.01)
    check_prediction(0.7, PATHS["t1"], 0.4)
    with pytest.raises(DataError, match=r"90% of the anatomy is segmented, against at most 20%"):
        check_prediction(0.9, PATHS["t1"], 0.2)


@pytest.mark.parametrize("directory", ["brats2021", "brats2024", "incomplete", "metastasis", "unlabelled"])
def test_real_cases_are_accepted_with_any_modalities(real, real_scans, directory):
    spellings = {"t1": "t1[n.]", "t1ce": "t1c", "t2": "t2[w.]", "flair": "[2_]f[.l]"}
    paths = {name: path for name, text in spellings.items() for path in real.glob(f"{directory}/*/*{text}*")}
    scans = crop_scans(read_scans(paths))
    references = GLIOMA_STATISTICS, aggregate_statistics([measure_case(real_scans)])
    for count in range(1, len(scans) + 1):
        for names, reference in itertools.product(itertools.combinations(scans, count), references):
            assert find_error({name: scans[name] for name in names}, reference) is None


@pytest.mark.parametrize("transform", [thicken_slices, shift_subvoxel])
def test_resampled_real_case_is_accepted(real_scans, transform):
    assert find_error({name: transform(scan) for name, scan in real_scans.items()}, GLIOMA_STATISTICS) is None


@pytest.mark.slow
def test_real_faults_are_refused(real_scans):
    swapped = swap_scans(real_scans, "t1", "t1ce")
    assert_error(find_error(swapped, GLIOMA_STATISTICS), "t1", "looks like t1ce")
    assert all(check_dataset([measure_case(swapped)] * 6, [PATHS] * 6, [False] * 6))
    for copy in (real_scans["t1"], shift_subvoxel(real_scans["t1"])):
        assert_error(find_error(real_scans | {"t1ce": copy}, GLIOMA_STATISTICS), "t1ce", "same scan")
    assert_error(find_error(real_scans | {"t2": real_scans["t2"][..., ::-1]}, GLIOMA_STATISTICS), "t2", "mirrored")
    for shifted, (name,) in iter_shifts(real_scans, 10):
        assert_error(find_error(shifted, GLIOMA_STATISTICS), name, "shifted")


def test_real_head_needs_its_mask_or_a_model_trained_with_skulls(real, real_scans):
    (directory,) = (real / "with_skull").iterdir()
    head = read_scans({name: next(directory.glob(f"*_{name}.*")) for name in (*PATHS, "brainmask")})
    mask = head.pop("brainmask") != 0
    assert_error(find_error(head, GLIOMA_STATISTICS), "t1", "includes the skull")
    assert find_error({name: scan * mask for name, scan in head.items()}, GLIOMA_STATISTICS) is None
    assert find_error(head, GLIOMA_STATISTICS_WITH_SKULL) is None
    assert find_error(real_scans, GLIOMA_STATISTICS_WITH_SKULL) is None
