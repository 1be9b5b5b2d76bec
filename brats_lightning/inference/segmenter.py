"""A trained model, or an ensemble of them, ready to segment cases."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from brats_lightning.datasets.case import Case, Scan
from brats_lightning.datasets.editions import Edition, get_edition
from brats_lightning.datasets.input_checks import check_case, check_prediction
from brats_lightning.datasets.labels import convert_labels, create_label_image
from brats_lightning.datasets.source import DataSource, find_missing_modalities
from brats_lightning.datasets.volume import CaseMetadata, Volume, VolumeFormat, read_case
from brats_lightning.inference.loading import load_predictor
from brats_lightning.inference.postprocessing import PostProcessing
from brats_lightning.inference.prediction import Prediction, decode_prediction
from brats_lightning.inference.predictor import Predictor
from brats_lightning.metrics.paper2d import compute_table_v
from brats_lightning.presets.tasks import find_modality
from brats_lightning.runtime.devices import autocast, choose_precision
from brats_lightning.runtime.drivers import is_cuda_usable
from brats_lightning.task import BACKGROUND_CLASS, IGNORE_CLASS
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.files import expand_home
from brats_lightning.utils.logging import logger

INPUT_CHECKS_ADVICE = "If the scans are right, --input_checks false accepts them."


class Segmenter:
    """Segments cases with one checkpoint, or with the mean probabilities of several.

    Example:
        >>> mask = Segmenter("runs/mine/checkpoints/best.ckpt").segment("data/BraTS20_Training_001")
        >>> mask.to_filename("mask.nii.gz")

    Args:
        checkpoints: One path or several. 2D and 3D networks may be mixed.
        flips: Average over every mirroring of the input.
        cleanup: Remove the components that the network is unsure of.
        window: Apply the network in windows of this side, to save memory.
        device: By default, a GPU if there is one.
        precision: `bf16-mixed`, `16-mixed` or `32-true`. By default, it follows the hardware, unless the model
            was told to train in 32 bits.
        input_checks: Refuse a case that is unlike the training data.
    """

    def __init__(
        self,
        checkpoints: str | Path | Sequence[str | Path | Predictor],
        flips: bool = False,
        cleanup: bool = True,
        window: int | None = None,
        device: str | torch.device | None = None,
        precision: str | int | None = None,
        input_checks: bool = True,
    ) -> None:
        self.flips, self.input_checks = flips, input_checks
        sources = [checkpoints] if isinstance(checkpoints, str | Path) else checkpoints
        self.members = [item if isinstance(item, Predictor) else load_predictor(expand_home(item)) for item in sources]
        if not self.members:
            raise BratsError("--ckpt_path needs at least one checkpoint.")
        first = self.members[0]
        for source, member in zip(sources, self.members, strict=True):
            if not member.task.has_outputs_of(first.task) or member.task.voxel_size_mm != first.task.voxel_size_mm:
                raise BratsError(f"{source} and {sources[0]} differ in classes, regions or voxel size.")
            if window is not None:
                member.windows = replace(member.windows, size=window)
        self.modalities = list(dict.fromkeys(name for member in self.members for name in member.modalities))
        self.task = replace(first.task, modalities=tuple(dict.fromkeys([*first.task.modalities, *self.modalities])))
        thresholds = [astuple(member.postprocessing) for member in self.members if member.postprocessing]
        self.postprocessing = None
        if cleanup and thresholds:
            self.postprocessing = PostProcessing(*np.median(thresholds, axis=0).tolist())
        self.to(torch.device(device or ("cuda" if is_cuda_usable() else "cpu")), precision)

    def to(self, device: torch.device, precision: str | int | None = None) -> None:
        if precision is None and any(member.metadata["needs_float32"] for member in self.members):
            precision = 32
        self.device, self.precision = device, choose_precision(device.type, precision)
        for member in self.members:
            member.network.to(device)

    def segment(
        self, case: str | Path | Mapping[str, str | Path | nib.Nifti1Image], edition: str | None = None
    ) -> nib.Nifti1Image:
        """The label map of one case, on its grid and in its edition's numbering.

        Args:
            case: Its directory, or a path or image for each modality and, optionally, for `brain_mask`.
            edition: The numbering, if the case's name doesn't decide it.
        """
        with tempfile.TemporaryDirectory() as directory:
            if isinstance(case, Mapping):
                cases = [self._create_case(case, edition, Path(directory))]
            elif len(cases := self.find_cases(DataSource(Path(case), edition))) > 1:
                raise BratsError(f"{case} holds {len(cases)} cases, but `segment` takes one. Use `predict` for many.")
            prediction = self.predict(self.read_volume(cases[0], self.get_volume_format(cases)))
            self.check_prediction(prediction)
            return self.create_mask(prediction)

    def find_cases(self, source: DataSource) -> list[Case]:
        return source.find_cases(self.task, self.members[0].edition)

    def get_volume_format(self, cases: Sequence[Case]) -> VolumeFormat:
        return VolumeFormat.for_cases(cases, self.task, self.modalities)

    def read_volume(self, case: Case, volume_format: VolumeFormat) -> Volume:
        """The checked scans, without labels."""
        self.check_modalities(case)
        volume = read_case(replace(case, label=None), volume_format)
        self.check_input(volume.metadata)
        return volume

    def check_modalities(self, case: Case) -> None:
        for member in self.members:
            if error := find_missing_modalities(case, member.modalities, member.metadata["accepts_missing_modalities"]):
                error.message += " A model takes incomplete cases only if trained with modality_dropout."
                raise error

    def check_input(self, metadata: CaseMetadata) -> None:
        case = metadata.case
        for member in self.members if self.input_checks else ():
            if reference := member.metadata["statistics"]:
                paths = {name: case.scans[name].path for name in member.modalities if name in case.scans}
                try:
                    check_case(metadata.statistics, paths, reference)
                except DataError as error:
                    raise DataError(error.path, f"{error.message} {INPUT_CHECKS_ADVICE}", case.id) from None

    def check_prediction(self, prediction: Prediction) -> None:
        if not self.input_checks:
            return
        metadata = prediction.metadata
        lesion_ml = prediction.lesion_probabilities.shape[1] * metadata.grid.voxel_mm3 / 1000
        limit = max(member.metadata["max_lesion_fraction"] for member in self.members)
        try:
            check_prediction(lesion_ml / metadata.statistics["foreground_ml"], metadata.case.reference_path, limit)
        except DataError as error:
            raise DataError(error.path, f"{error.message} {INPUT_CHECKS_ADVICE}", metadata.case.id) from None

    def get_output_edition(self, case: Case) -> Edition:
        """The case's own, if it has any of the model's classes, and otherwise that of the training data."""
        has_shared_class = case.edition and set(case.edition.task.classes) & set(self.task.classes)
        return case.edition if case.edition and has_shared_class else self.members[0].edition

    def log_missing_classes(self, cases: Sequence[Case]) -> None:
        for edition in dict.fromkeys(map(self.get_output_edition, cases)):
            if missing := set(edition.class_names.values()) - {*self.task.classes, BACKGROUND_CLASS, IGNORE_CLASS}:
                values = edition.describe_values(missing)
                logger.warning(f"The model can't produce these labels of {edition.name}: {values}.")

    def create_mask(self, prediction: Prediction) -> nib.Nifti1Image:
        case = prediction.metadata.case
        edition = self.get_output_edition(case)
        labels = prediction.to_file_array(convert_labels(prediction.cleaned.labels, self.task, edition.task))
        return create_label_image(labels, edition, case.reference_path)

    @torch.inference_mode()
    def predict(self, volume: Volume, keep_probabilities: bool = False) -> Prediction:
        total, paper2d_scores, case = None, {}, volume.metadata.case
        for member in self.members:
            with autocast(self.device, self.precision):
                logits = member.compute_logits(volume, self.device, self.flips)
            probabilities = member.compute_probabilities(logits, volume)
            total = probabilities if total is None else total.add_(probabilities)
            if len(self.members) == 1 and member.metadata["paper2d_scores"] and volume.labels is not None:
                assert case.edition is not None
                converted = replace(volume, labels=convert_labels(volume.labels, case.edition.task, self.task))
                paper2d_scores = compute_table_v(logits, member.crop_labels(converted, self.device), self.task)
        assert total is not None
        mean = total.div_(len(self.members)) if len(self.members) > 1 else total
        prediction = decode_prediction(mean, volume, self.members[0].codec, keep_probabilities)
        prediction.paper2d_scores, prediction.postprocessing = paper2d_scores, self.postprocessing
        editions = self.get_output_edition(case), self.members[0].edition
        if self.postprocessing and any(edition.has_small_lesions for edition in editions):
            prediction.postprocessing = self.postprocessing.keep_small_lesions()
        return prediction

    def _create_case(
        self, files: Mapping[str, str | Path | nib.Nifti1Image], edition: str | None, directory: Path
    ) -> Case:
        paths: dict[str, Path] = {}
        for name, file in files.items():
            role = name if name == "brain_mask" else find_modality(name, self.task.modalities)
            if role is None or role in paths:
                raise BratsError(f"{name!r} must be one of {list(self.task.modalities)} or brain_mask, each once.")
            paths[role] = expand_home(file) if isinstance(file, str | Path) else directory / f"{len(paths)}_{role}.nii"
            if not isinstance(file, str | Path):
                nib.save(file, paths[role])
        scans = {name: Scan(paths[name]) for name in self.task.modalities if name in paths}
        if not scans:
            raise BratsError(f"`segment` needs scans of {self.modalities}, got {list(files)}.")
        case_edition = get_edition(edition) if edition else None
        return Case("input", "input", scans, edition=case_edition, brain_mask=paths.get("brain_mask"))
