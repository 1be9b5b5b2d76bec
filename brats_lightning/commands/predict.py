"""`brats predict`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import distributed

from brats_lightning.commands.launching import Checkpoints, launch_on_devices, to_checkpoint_paths
from brats_lightning.commands.prediction_writer import PredictionWriter
from brats_lightning.commands.submission import check_submission
from brats_lightning.datasets.case import Case
from brats_lightning.datasets.source import DataSource
from brats_lightning.inference.pipeline import map_predictions
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.inference.volume_table import VolumeRow
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.runtime.cluster import DeviceConfig
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import raise_data_errors
from brats_lightning.utils.files import expand_home
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_count, format_names


def predict(
    ckpt_path: Checkpoints,
    *,
    output: Path,
    data: DataSource = DataSource(),  # noqa: B008
    probabilities: bool = False,
    previews: bool = False,
    submission: bool = False,
    flips: bool = False,
    cleanup: bool = True,
    input_checks: bool = True,
    window: int | None = None,
    overwrite: bool = False,
    trainer: DeviceConfig = DeviceConfig(),  # noqa: B008
) -> list[Path]:
    """Write `<case>.nii.gz` for every case, on its grid and in its edition's numbering, and `volumes.csv`.

    Args:
        ckpt_path: A checkpoint, or several as an ensemble.
        output: The directory to write to or, for a submission, a .zip file.
        data: The cases, labelled or not.
        probabilities: Also write `probabilities/<case>.nii.gz`, with a volume for each region.
        previews: Also write `previews/<case>.png`, and an `index.html` with the least confident cases first.
        submission: Write only the masks, as the challenge's validator takes them.
        flips: Average over every mirroring of the input.
        cleanup: Remove the components that the network is unsure of.
        input_checks: Refuse cases that are unlike the training data.
        window: Apply the network in windows of this side, to save memory.
        overwrite: Replace the results that are already there.
        trainer: Devices and precision.
    """
    output, paths = expand_home(output), to_checkpoint_paths(ckpt_path)
    segmenter = Segmenter(paths, flips, cleanup, window, device="cpu", input_checks=input_checks)
    if data.root and (run := RunDirectory.find_by_checkpoint(paths[0])):  # The run's own data keeps its edition.
        data = replace(data, edition=run.resolve_data_source(data).edition)
    cases = segmenter.find_cases(data)
    data.check_output_outside_dataset(cases, output, "--output")
    writer = PredictionWriter(segmenter, cases, output, previews, submission)
    if submission:
        check_submission(output, cases, writer.is_archive, overwrite, has_other_outputs=probabilities or previews)
    writer.check_destination(overwrite)
    with launch_on_devices(segmenter, trainer):
        if get_process_rank() == 0:  # First, so that neither a refused case nor a kill leaves a stale result.
            writer.remove_results()
        if distributed.is_initialized():
            distributed.barrier()
        read_volume = partial(segmenter.read_volume, volume_format=segmenter.get_volume_format(cases))
        rows, errors = map_predictions(segmenter, cases, read_volume, writer.write_case, "Predicting", probabilities)
    if get_process_rank() == 0:
        writer.write_summaries(rows, errors)
        if rows and not (writer.is_archive and errors):
            _log_summary(segmenter, cases, rows)
            details = f", and their volumes in {writer.table.path}" if writer.table else ""
            logger.info(f"Written: {format_count(len(rows), 'mask')} in {output}{details}")
    raise_data_errors(errors, f"Those cases have no mask{', so no archive was written' * writer.is_archive}.")
    return [output] if writer.is_archive else writer.mask_paths


def _log_summary(segmenter: Segmenter, cases: Sequence[Case], rows: Sequence[VolumeRow]) -> None:
    for edition in dict.fromkeys(map(segmenter.get_output_edition, cases)):
        logger.info(f"Labels in the {edition.name} numbering: {edition.describe_values(segmenter.task.classes)}.")
    segmenter.log_missing_classes(cases)
    if cleaned_rows := [row for row in rows if row["removed_components"]]:
        count, largest = sum(row["removed_components"] for row in rows), max(rows, key=lambda row: row["removed_ml"])
        logger.info(
            f"Clean-up removed {format_count(count, 'uncertain or tiny component')} in "
            f"{format_count(len(cleaned_rows), 'case')}: at most {largest['removed_ml']:.2f} ml, in {largest['case']}."
        )
    if incomplete := [row["case"] for row in rows if row["missing_modalities"]]:
        logger.warning(f"{format_count(len(incomplete), 'case')} lacked a modality: {format_names(incomplete)}.")
    if not segmenter.input_checks:
        logger.warning("The input checks were off.")
