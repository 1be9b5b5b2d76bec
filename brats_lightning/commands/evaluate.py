"""`brats evaluate`."""

from collections import Counter
from pathlib import Path

import numpy as np

from brats_lightning.datasets.case import Case
from brats_lightning.datasets.discovery import discover_labels
from brats_lightning.datasets.editions import CUSTOM_COHORT, describe_editions, get_edition
from brats_lightning.datasets.labels import convert_labels, read_labels
from brats_lightning.datasets.layouts.suffixes import find_label_maps, get_label_case_id
from brats_lightning.datasets.source import EXCLUDE_ADVICE, DataSource, log_notes, parse_names
from brats_lightning.datasets.splits import read_split
from brats_lightning.datasets.task_loading import load_task
from brats_lightning.datasets.volume import check_same_grid
from brats_lightning.imaging.boxes import find_bounding_box
from brats_lightning.metrics.score_file import write_scores
from brats_lightning.metrics.scores import ScoreRow, score_case
from brats_lightning.metrics.summary import print_scores
from brats_lightning.presets.rules import RulesYear, get_rules
from brats_lightning.runs.outputs import check_score_output
from brats_lightning.task import IGNORE, Task
from brats_lightning.utils.errors import BratsError, DataError, raise_data_errors
from brats_lightning.utils.files import expand_home
from brats_lightning.utils.logging import logger
from brats_lightning.utils.parallel import map_collecting_errors
from brats_lightning.utils.text import format_count, format_names

# Voxel counts by true and predicted class.
_Confusion = Counter[tuple[str, str]]


def evaluate(
    predicted: Path,
    truth: Path,
    *,
    output: Path | None = None,
    rules: RulesYear | None = None,
    edition: str | int | None = None,
    predicted_edition: str | int | None = None,
    task: str | None = None,
    split: Path | None = None,
    exclude: list[str] | str = "",
) -> list[ScoreRow]:
    """Score anyone's label maps. Every case of the truth needs a prediction.

    Args:
        predicted: A directory of `<case>.nii.gz`, flat or nested.
        truth: A flat directory of label maps, or any dataset.
        output: The score file to write.
        rules: The year whose lesion-wise rules apply. By default, each edition's own.
        edition: The truth's label scheme, where the files don't decide it.
        predicted_edition: The predictions' label scheme, if it isn't the truth's.
        task: A YAML file, for classes and regions of your own.
        split: Score only the test cases of this split file.
        exclude: Cases to leave out.
    """
    predicted, truth = expand_home(predicted), expand_home(truth)
    scheme = get_edition(predicted_edition) if predicted_edition else None
    result = discover_labels(truth, edition, parse_names(exclude), load_task(task))
    raise_data_errors(result.errors, EXCLUDE_ADVICE)
    log_notes(result.notes)
    cases = _select_test_cases(result.cases, Path(split)) if split else result.cases
    if not cases:
        raise BratsError("No case is left to score.")
    if output:
        DataSource(truth).check_output_outside_dataset(result.cases, Path(output), "--output")
        check_score_output(Path(output))
    prediction_paths = _find_predictions(predicted, cases)

    def score(case: Case) -> tuple[list[ScoreRow], _Confusion]:
        assert case.label and case.edition
        path, own_task, own_scheme = prediction_paths[case.id], case.edition.task, scheme or case.edition
        target, grid = read_labels(case.label, case.edition)
        prediction, prediction_grid = read_labels(path, own_scheme)
        check_same_grid(path, prediction_grid, case.label, grid)
        prediction = convert_labels(
            grid.from_canonical(prediction_grid.to_canonical(prediction)), own_scheme.task, own_task
        )
        rule_set = get_rules(case.edition.cohort, rules or case.edition.rules_year)
        rows = score_case(case.id, prediction, target, grid.spacing, own_task, rule_set)
        return rows, _count_confusion(prediction, target, own_task)

    results, errors = map_collecting_errors(score, cases, "Scoring")
    raise_data_errors(errors)
    if not scheme and not task and not any(case.edition and case.edition.cohort == CUSTOM_COHORT for case in cases):
        _check_same_scheme({case.id: confusion for case, (_, confusion) in zip(cases, results, strict=True)})
    rows = [row for case_rows, _ in results for row in case_rows]
    if output:
        write_scores(Path(output), rows)
    print_scores("Scores", rows, [output] if output else [])
    return rows


def _count_confusion(prediction: np.ndarray, target: np.ndarray, task: Task) -> _Confusion:
    box = find_bounding_box(target)
    pairs = target[box].astype(np.uint16) << 8 | prediction[box]
    counts = np.bincount(pairs[pairs > 255])
    label_pairs = ((divmod(int(pair), 256), int(counts[pair])) for pair in np.flatnonzero(counts))
    names = dict(enumerate(task.classes, start=1))
    return Counter({(names[a], names[b]): count for (a, b), count in label_pairs if b and IGNORE not in (a, b)})


def _check_same_scheme(confusions: dict[str, _Confusion]) -> None:
    """Some schemes use the same values for other classes. No network confuses two classes in both directions."""
    total: _Confusion = Counter()
    for confusion in confusions.values():
        total.update(confusion)
    confused_with = {}
    for name in {true_class for true_class, _ in total}:
        counts = Counter({predicted: count for (true_class, predicted), count in total.items() if true_class == name})
        if counts[name] < 0.25 * counts.total():
            confused_with[name] = counts.most_common(1)[0][0]
    if any(confused_with.get(other) == name != other for name, other in confused_with.items()):
        worst = max(confusions, key=lambda case: sum(n for (a, b), n in confusions[case].items() if a != b))
        raise BratsError(
            f"The predictions seem to be in another label scheme: two classes are swapped, most of all in {worst}. "
            f"Name their scheme with --predicted_edition, even if it is the truth's. {describe_editions()}"
        )


def _select_test_cases(cases: list[Case], split: Path) -> list[Case]:
    names = {name.casefold(): name for name, subset in read_split(split).items() if subset == "test"}
    if unknown := sorted(names.keys() - {case.id.casefold() for case in cases}):
        raise DataError(
            split, f"lists {format_names([names[key] for key in unknown])}, but the truth has no such case."
        )
    return [case for case in cases if case.id.casefold() in names]


def _find_predictions(directory: Path, cases: list[Case]) -> dict[str, Path]:
    if not directory.is_dir():
        raise DataError(directory, "is not a directory of predictions.")
    paths_by_id: dict[str, list[Path]] = {}
    for label_map in find_label_maps(directory):
        paths_by_id.setdefault(label_map.id.casefold(), []).append(label_map.files[0])
    unused_count = len(paths_by_id.keys() - {case.id.casefold() for case in cases})
    if pending := {case.id.casefold(): case for case in cases if case.id.casefold() not in paths_by_id}:
        for path in sorted(directory.glob("[!.]*/**/[!.]*")):
            case = pending.get((get_label_case_id(path) or "").casefold())
            # The directory may also hold the truth, or `predict`'s probability maps.
            if case and case.label and path.parent.name != "probabilities" and not path.samefile(case.label):
                paths_by_id.setdefault(case.id.casefold(), []).append(path)
    if missing := [case.id for case in cases if case.id.casefold() not in paths_by_id]:
        raise DataError(
            directory,
            f"has no prediction for {format_count(len(missing), 'case')}: {format_names(missing)}. "
            "Expected <case>.nii.gz or <case>_seg.nii.gz. To score fewer cases on purpose, use --split or --exclude.",
        )
    for case in cases:
        if len(paths := paths_by_id[case.id.casefold()]) > 1:
            raise DataError(paths[0], f"and {paths[1]} both claim to be the prediction for {case.id}.")
    if unused_count:
        logger.info(f"Skipping {format_count(unused_count, 'prediction')} with no truth to score against.")
    return {case.id: paths_by_id[case.id.casefold()][0] for case in cases}
