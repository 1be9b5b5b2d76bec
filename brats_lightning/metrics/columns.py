"""The registry of score columns, in the order of a score file."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal


@dataclass(frozen=True)
class ScoreColumn:
    """One numeric column of a score file.

    Attributes:
        format: The format specification of a mean.
        allows_nan: Some rules leave the value undefined.
        is_primary: The printed summary gives its median and interval, and not only its mean.
    """

    name: str
    title: str
    format: str = ".4f"
    valid_range: tuple[float, float] = (0, 1)
    lower_is_better: bool = False
    kind: Literal["score", "count", "volume"] = "score"
    allows_nan: bool = False
    is_primary: bool = False

    def is_valid(self, value: float) -> bool:
        if math.isnan(value):
            return self.allows_nan
        return self.valid_range[0] <= value <= self.valid_range[1] and (self.kind != "count" or value % 1 == 0)


_distance = partial(ScoreColumn, format=".2f", lower_is_better=True, is_primary=True)
_count = partial(ScoreColumn, format=".2f", valid_range=(0, math.inf), kind="count")
_volume = partial(ScoreColumn, format=".2f", valid_range=(0, 1e6), kind="volume")

SCORE_COLUMNS = {
    column.name: column
    for column in (
        ScoreColumn("dice", "Dice", is_primary=True),
        ScoreColumn("precision", "Precision"),
        ScoreColumn("sensitivity", "Sensitivity"),
        ScoreColumn("specificity", "Specificity", format=".5f"),
        ScoreColumn("iou", "IoU"),
        _distance("hd95", "HD95 (mm)", valid_range=(0, 10_000)),
        ScoreColumn("lesion_dice", "Lesion-wise Dice", allows_nan=True, is_primary=True),
        _distance("lesion_hd95", "Lesion-wise HD95 (mm)", valid_range=(0, math.inf), allows_nan=True),
        ScoreColumn("nsd", "NSD (1 mm)"),
        ScoreColumn("lesion_nsd", "Lesion-wise NSD", allows_nan=True),
        ScoreColumn("lesion_nsd05", "Lesion-wise NSD (0.5 mm)"),
        _count("lesion_tp", "Detected lesions"),
        _count("lesion_fp", "False-positive lesions", lower_is_better=True),
        _count("lesion_fn", "Missed lesions", lower_is_better=True),
        ScoreColumn("lesion_f1", "Lesion F1", allows_nan=True),
        _count("large_lesion_tp", "Detected large lesions", allows_nan=True),
        _count("large_lesion_fn", "Missed large lesions", lower_is_better=True, allows_nan=True),
        ScoreColumn("large_lesion_f1", "Large-lesion F1", allows_nan=True),
        _count("small_lesion_tp", "Detected small lesions", allows_nan=True),
        _count("small_lesion_fn", "Missed small lesions", lower_is_better=True, allows_nan=True),
        ScoreColumn("small_lesion_f1", "Small-lesion F1", allows_nan=True),
        _volume("true_ml", "True volume (ml)"),
        _volume("predicted_ml", "Predicted volume (ml)"),
    )
}
KEY_COLUMNS = ("case", "region")
TEXT_COLUMNS = ("rules", "input_checks")
