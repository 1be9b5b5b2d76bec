"""The files that `brats predict` writes."""

from collections.abc import Sequence
from pathlib import Path

from brats_lightning.commands.submission import get_staging_directory, write_archive
from brats_lightning.datasets.case import Case
from brats_lightning.imaging.nifti import create_image_like, write_image
from brats_lightning.inference.prediction import Prediction
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.inference.volume_table import VolumeRow, VolumeTable, add_volume_changes, measure_prediction
from brats_lightning.report.previews import is_review_page, write_preview, write_review_page
from brats_lightning.runs.outputs import check_output_file
from brats_lightning.utils.console import get_process_rank
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.logging import logger
from brats_lightning.utils.text import format_names


class PredictionWriter:
    """Every rank writes its own cases. Rank 0 removes earlier results, and writes the summaries."""

    def __init__(
        self, segmenter: Segmenter, cases: Sequence[Case], output: Path, has_previews: bool, is_submission: bool
    ) -> None:
        self.segmenter, self.cases, self.output = segmenter, cases, output
        self.has_previews, self.is_submission = has_previews, is_submission
        self.is_archive = output.suffix.lower() == ".zip" and not output.is_dir()
        self.directory = get_staging_directory(output) if self.is_archive else output
        self.mask_paths = [self._list_result_paths(case)[0] for case in cases]
        self.table = None if is_submission else VolumeTable(output / "volumes.csv")
        self.page = output / "index.html"
        # An earlier page must not go stale.
        self.has_page = has_previews or (self.page.is_file() and is_review_page(self.page))

    def check_destination(self, overwrite: bool) -> None:
        if not self.is_submission and (self.is_archive or self.output.is_file()):
            raise BratsError(f"--output {self.output} must be a directory. Only a --submission can be a .zip file.")
        if not (overwrite or self.is_archive) and get_process_rank() == 0 and (paths := self._find_existing_paths()):
            names = format_names([str(path.relative_to(self.directory)) for path in paths])
            raise BratsError(f"{self.output} already holds {names}. Choose another --output, or pass --overwrite.")
        if self.has_previews:
            check_output_file(self.page, ".html", "a review page", is_review_page)

    def remove_results(self) -> None:
        for path in (*self._find_existing_paths(), *[self.page] * self.has_page):
            path.unlink(missing_ok=True)
        if self.table and self.table.rows:
            self.table.remove_measurements([case.id for case in self.cases])
            self.table.write()

    def write_case(self, prediction: Prediction) -> VolumeRow:
        self.segmenter.check_prediction(prediction)
        case, task = prediction.metadata.case, self.segmenter.task
        mask_path, probability_path, preview_path = self._list_result_paths(case)
        if prediction.probabilities is not None:
            maps = prediction.to_file_array(prediction.probabilities)
            write_image(probability_path, create_image_like(maps, case.reference_path))
        if self.has_previews:
            labels = prediction.to_volume_labels(prediction.cleaned.labels)
            write_preview(preview_path, prediction.volume.get_scans(), labels, task, (task.voxel_size_mm,) * 3)
        write_image(mask_path, self.segmenter.create_mask(prediction))
        return measure_prediction(self.segmenter, prediction)

    def write_summaries(self, rows: Sequence[VolumeRow], errors: Sequence[DataError]) -> None:
        """The archive, or `volumes.csv` and the review page."""
        if self.is_archive:
            write_archive(self.output, [] if errors else self.mask_paths)
        if self.table and rows:
            add_volume_changes(rows, self.cases)
            self.table.write(rows)
        if self.table and self.has_page:
            refusals = [(str(error.case), str(error)) for error in errors]
            write_review_page(self.page, list(self.table.rows.values()), self.segmenter.task, refusals)
            logger.info(f"Review page: {self.page.absolute()}")

    def _find_existing_paths(self) -> list[Path]:
        return [path for case in self.cases for path in self._list_result_paths(case) if path.exists()]

    def _list_result_paths(self, case: Case) -> list[Path]:
        return [
            self.directory / f"{case.id}.nii.gz",
            self.directory / "probabilities" / f"{case.id}.nii.gz",
            self.directory / "previews" / f"{case.id}.png",
        ]
