"""Score a segmenter on labelled cases, as `fit` does at its end and as `validate` and `test` do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.labels import convert_labels, read_labels
from brats_lightning.imaging.nifti import write_image
from brats_lightning.inference.pipeline import VolumeReader, map_predictions
from brats_lightning.inference.prediction import Prediction
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.metrics.score_file import write_scores
from brats_lightning.metrics.scores import ScoreRow, score_case
from brats_lightning.presets.rules import get_rules
from brats_lightning.utils.errors import BratsError, raise_data_errors
from brats_lightning.utils.tables import write_table


@dataclass
class Scores:
    rows: list[ScoreRow]
    paper2d_rows: list[dict[str, Any]]

    def write(self, path: Path) -> list[Path]:
        """Write the score file, and beside it the 2D paper's measures with their mean, if there are any."""
        write_scores(path, self.rows)
        if not self.paper2d_rows:
            return [path]
        _, *names = self.paper2d_rows[0]
        means = {name: sum(row[name] for row in self.paper2d_rows) / len(self.paper2d_rows) for name in names}
        paper2d_path = path.with_name(f"{path.stem}_paper2d.csv")
        write_table(paper2d_path, ["case", *names], [*self.paper2d_rows, {"case": "(mean)", **means}])
        return [path, paper2d_path]


def score_prediction(prediction: Prediction, rules_year: int | None = None) -> list[ScoreRow]:
    """On the label file's grid, and on the regions of the case's edition."""
    case = prediction.metadata.case
    assert case.label and case.edition
    target, grid = read_labels(case.label, case.edition)
    labels = prediction.to_file_array(convert_labels(prediction.cleaned.labels, prediction.task, case.edition.task))
    labels = grid.from_canonical(prediction.metadata.grid.to_canonical(labels))
    rules = get_rules(case.edition.cohort, rules_year or case.edition.rules_year)
    return score_case(case.id, labels, target, grid.spacing, case.edition.task, rules)


def score_cases(
    segmenter: Segmenter,
    cases: Sequence[Case],
    read_volume: VolumeReader,
    mask_directory: Path | None = None,
    rules_year: int | None = None,
) -> Scores:
    def process(prediction: Prediction) -> tuple[list[ScoreRow], dict[str, float]]:
        if mask_directory:
            write_image(mask_directory / f"{prediction.metadata.case.id}.nii.gz", segmenter.create_mask(prediction))
        return score_prediction(prediction, rules_year), prediction.paper2d_scores

    for case in cases:
        if case.edition and segmenter.get_output_edition(case) != case.edition:
            raise BratsError(
                f"{case.id} is labelled {case.edition.describe_values()}, "
                f"but the model's classes are {list(segmenter.task.classes)}."
            )
    segmenter.log_missing_classes(cases)
    results, errors = map_predictions(segmenter, cases, read_volume, process, "Scoring")
    raise_data_errors(errors)
    override = {} if segmenter.input_checks else {"input_checks": "off"}
    return Scores(
        [row | override for rows, _ in results for row in rows],
        [{"case": rows[0]["case"], **paper2d} for rows, paper2d in results if paper2d],
    )
