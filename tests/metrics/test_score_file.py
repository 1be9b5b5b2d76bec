import math

import numpy as np
import pytest

from brats_lightning.metrics.score_file import get_columns, is_score_file, read_scores, write_scores
from brats_lightning.utils.errors import DataError

FORMAT_1 = """case,region,dice,precision,sensitivity,specificity,iou,hd95,lesion_dice,lesion_hd95
a,WT,0.5,1,1,1,1,2.5,1,374
a,TC,0.25,1,1,1,1,0,1,0
"""
MIXED_ROWS = [
    {"case": "a", "region": "WT", "dice": 0.5, "lesion_nsd05": 0.25, "rules": "2025 GLI", "input_checks": "skipped"},
    {"case": "b", "region": "Liver", "dice": 1.0, "lesion_hd95": math.inf, "lesion_tp": 2, "rules": "2026 custom"},
    {"case": "b", "region": "et", "dice": 1.0, "lesion_hd95": math.nan, "lesion_tp": 0, "rules": "2026 custom"},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scores.csv"


def test_rows_with_different_rules_and_regions_survive_a_round_trip(path):
    write_scores(path, MIXED_ROWS)
    header = "case,region,dice,lesion_hd95,lesion_nsd05,lesion_tp,rules,input_checks"
    assert path.read_text().splitlines()[0] == ",".join(get_columns(MIXED_ROWS)) == header
    np.testing.assert_equal(read_scores(path), MIXED_ROWS)
    assert is_score_file(path)


def test_a_format_1_file_has_the_2023_rules(path):
    path.write_text(FORMAT_1)
    assert [(row["dice"], row["rules"]) for row in read_scores(path)] == [(0.5, "2023"), (0.25, "2023")]
    assert is_score_file(path)


@pytest.mark.parametrize(
    "text",
    [
        FORMAT_1.replace(",", ";").replace(".", ",").replace("WT", "wt").replace("dice", "Dice"),
        FORMAT_1.replace("lesion_hd95", "lesion_hd95,notes").replace("374", "374,look again"),
        FORMAT_1.replace("lesion_hd95", "lesion_hd95,").replace("374", "374,look again"),
        "My results\n" + FORMAT_1,
    ],
)
def test_an_edited_file_is_readable_but_protected(path, text):
    path.write_text(FORMAT_1)
    expected = read_scores(path)
    path.write_text(text)
    assert read_scores(path) == expected
    assert not is_score_file(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:-7], "line 3 has no value for hd95"),
        (FORMAT_1 + "a,wt,0.5,1,1,1,1,2.5,1,374\n", "line 4 repeats the region WT of case a"),
        (FORMAT_1 + "checked on Monday,,,,,,,,,\n", "line 4 has no value for region"),
        (FORMAT_1.replace("0.25", "25"), "dice is '25'"),
        (FORMAT_1.replace("0.25", "nan"), "dice is 'nan'"),
        (FORMAT_1.replace("2.5", "far"), "hd95 is 'far'"),
        (FORMAT_1.splitlines()[0], "holds no scores"),
        ("case,region,dice,lesion_tp,rules\na,WT,1,1.5,2024 GLI", "lesion_tp is '1.5'"),
        ("case,region,dice,rules\na,WT,0.", "line 2 has no value for rules"),
        ("case,region,dice,rules\na,WT,1,20", "rules must start with a year"),
        ("", "has no column named"),
    ],
)
def test_an_invalid_file_is_an_error(path, text, message):
    path.write_text(text)
    with pytest.raises(DataError, match=message):
        read_scores(path)
    assert not is_score_file(path)
