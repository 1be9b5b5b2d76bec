import pytest

from brats_lightning.report.descriptions import list_warnings
from brats_lightning.report.methods import get_patients, load_methods
from brats_lightning.utils.errors import BratsError
from tests.report.helpers import create_rows, write_run, write_score_file


def write_fold(directory, name, seed, fold):
    return write_run(directory / name, create_rows({f"c{fold}": seed / 10 + fold / 100}), seed, fold=fold, folds=2)


def test_folds_are_pooled_within_each_seed(tmp_path):
    (method,) = load_methods([write_fold(tmp_path, f"unet-s{s}-f{f}", s, f) for f in (0, 1) for s in (1, 2)])
    assert method.name == "unet"
    assert method.get_values("dice", "WT").tolist() == [[0.1, 0.11], [0.2, 0.21]]


def test_folds_with_a_seed_each_are_one_replicate(tmp_path):
    (method,) = load_methods([write_fold(tmp_path, f"unet/fold{fold}", fold, fold) for fold in (0, 1)])
    assert (method.name, len(method.replicates), method.cases) == ("unet", 1, ["c0", "c1"])


def test_a_fold_that_only_one_seed_has_is_left_out(tmp_path):
    methods = load_methods([write_fold(tmp_path, f"{s}{f}", s, f) for s, f in [(0, 0), (0, 1), (1, 0)]])
    assert methods[0].cases == ["c0"]
    assert "leaves out 1 case " in list_warnings(methods)[0]


def test_a_repeated_fold_is_refused(tmp_path):
    with pytest.raises(BratsError, match="both test on c0"):
        load_methods([write_fold(tmp_path, name, 0, 0) for name in "ab"])


@pytest.mark.parametrize(
    ("change", "method_count"),
    [
        ({"seed": 1}, 1),
        ({"seed": 1, "workers": 4}, 1),
        ({"seed": 1, "width": 4}, 2),
        ({"seed": 1, "split_seed": 1}, 2),
        ({}, 2),
    ],
)
def test_runs_are_one_method_only_with_the_same_settings_and_another_seed(tmp_path, change, method_count):
    rows = create_rows({"c": 0.5})
    methods = load_methods([write_run(tmp_path / "a/run", rows), write_run(tmp_path / "b/run", rows, **change)])
    assert len({method.name for method in methods}) == len(methods) == method_count


def test_patients_come_from_the_split_and_otherwise_from_the_name(tmp_path):
    scores = write_score_file(tmp_path / "a.csv", {"x": 0.5, "BraTS-GLI-00001-001": 0.5})
    run = write_run(tmp_path / "run", create_rows({"x": 0.5}), patients={"x": "p"})
    assert get_patients(load_methods([scores, run])) == {"x": "p", "BraTS-GLI-00001-001": "brats-gli-00001"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rules": "2023"}, None),
        ({"rules": "2024 GLI"}, "a: the 2023 rules (GLI); b: the 2024 rules (GLI)"),
        ({"rules": "2023 MET"}, "different rules"),
        ({"input_checks": "off"}, "input_checks off, so implausible scans were not refused: b."),
    ],
)
def test_rules_and_input_checks_are_compared(tmp_path, options, expected):
    paths = (
        write_score_file(tmp_path / "a.csv", {"c": 0.5}),
        write_score_file(tmp_path / "b.csv", {"c": 0.5}, **options),
    )
    warnings = list_warnings(load_methods(paths))
    assert expected in warnings[0] if expected else not warnings
