"""The LightningDataModule: cases, their split, and loaders over the cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
import torchio as tio
from lightning.pytorch import LightningDataModule

from brats_lightning.datasets import splits
from brats_lightning.datasets.auditing import detect_task, find_implausible_cases
from brats_lightning.datasets.cache import Cache
from brats_lightning.datasets.cache_entry import CacheEntry
from brats_lightning.datasets.case import Case
from brats_lightning.datasets.fingerprints import find_matches
from brats_lightning.datasets.labels import create_label_table, has_unknown_labels
from brats_lightning.datasets.patients import (
    PatientFingerprint,
    create_fingerprint,
    find_cases_of_patients,
    group_patients,
)
from brats_lightning.datasets.source import (
    EXCLUDE_ADVICE,
    DataSource,
    find_missing_modalities,
    parse_names,
    select_labelled_cases,
)
from brats_lightning.datasets.task_loading import load_task
from brats_lightning.datasets.volume import VolumeFormat
from brats_lightning.inference.held_out import (
    CaseSelector,
    select_checked_cases,
    select_unseen_cases,
    select_validation_cases,
)
from brats_lightning.inference.preprocessing import Preprocessing
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.runs.checkpoint import CheckpointMetadata, get_seen_patients
from brats_lightning.task import Task
from brats_lightning.training.data.augmentation import Augmentation
from brats_lightning.training.data.batches import BatchBuilder, HostBatch, PoolBatch
from brats_lightning.training.data.loaders import CaseBatch, CaseLoader, PatchLoader, PoolLocation
from brats_lightning.training.data.patch_queue import PatchQueue
from brats_lightning.training.data.samplers import OriginSampler, TileSampler, TorchioSampler, TumourSampler
from brats_lightning.training.factories import SamplerFactory
from brats_lightning.utils.errors import BratsError, raise_data_errors
from brats_lightning.utils.logging import logger
from brats_lightning.utils.parallel import count_usable_cores
from brats_lightning.utils.text import format_count, format_names

_MISSING_MODALITY_ADVICE = (
    f"{EXCLUDE_ADVICE} To train without a modality, set --data.preprocessing.modalities or "
    "--model.augmentation.modality_dropout."
)


class BratsDataModule(LightningDataModule):
    """Patches to train on, and whole cases to validate, test and predict on.

    Args:
        root: The directory that you unpacked, a CSV or .xlsx manifest, or a list of them.
        edition: The label scheme, where the files don't decide it.
        exclude: Cases to leave out.
        cache_dir: Where decompressed cases are kept. By default, in your cache directory.
        stage_dir: Copy the cache here before training, such as to a node's own disk.
        split: A CSV file of `case, subset` to use instead of a drawn split.
        shares: The shares of patients for training, validation and test.
        split_seed: Decides the drawn split. With null, it follows `seed_everything`.
        fold: Cross-validate: test on this fold, counted from 0. `all` holds out no test fold.
        folds: The number of folds.
        patch_size: Slices, rows and columns of a patch. Two numbers make it a slice, for a 2D network.
        batch_size: Patches a step, on each device.
        steps_per_epoch: Steps between validations and checkpoints.
        sampling: `tumour` draws random patches. `tiles` takes each tile of each case's field of view once an epoch.
        tumour_share: The fraction of random patches that contain tumour for certain, unless there is a `sampler`.
        sampler: A TorchIO sampler to use instead, such as `torchio.LabelSampler`. It gets `patch_size` from here.
        patches_per_volume: Random patches to take from a volume each time it is read. By default, four batches.
        pool_size: Volumes whose patches are shuffled together. Twice as many are in memory.
        pool: Where those volumes are kept. `auto` chooses the GPU if they fit beside the network.
        preprocessing: What the network sees of a case.
        transforms: TorchIO transforms, applied to each patch on the CPU.
        workers: Threads that load, or processes if there are transforms. By default, it follows the cores.
        task: The modalities, classes and regions: a preset's name or a YAML file. By default, the data's own.
        input_checks: Refuse implausible cases: a skull, or swapped, copied or misregistered modalities.
    """

    def __init__(
        self,
        root: list[Path] | Path = Path("data"),
        edition: str | int | None = None,
        exclude: list[str] | str = "",
        cache_dir: Path | None = None,
        stage_dir: Path | None = None,
        split: Path | None = None,
        shares: tuple[float, float, float] = (0.8, 0.1, 0.1),
        split_seed: int | None = 0,
        fold: int | Literal["all"] | None = None,
        folds: int = 5,
        patch_size: tuple[int, int, int] | tuple[int, int] = (128, 128, 128),
        batch_size: int = 2,
        steps_per_epoch: int = 250,
        sampling: Literal["tumour", "tiles"] = "tumour",
        tumour_share: float = 0.5,
        sampler: SamplerFactory | None = None,
        patches_per_volume: int | None = None,
        pool_size: int = 32,
        pool: PoolLocation = "auto",
        preprocessing: Preprocessing = Preprocessing(),  # noqa: B008
        transforms: list[tio.Transform] | None = None,
        workers: int | None = None,
        task: str | dict[str, Any] | None = None,
        input_checks: bool = True,
    ) -> None:
        super().__init__()
        for name, value, limit in (
            *(("patch_size", side, 512) for side in patch_size),
            ("patch_size's voxel count", math.prod(patch_size), 2**24),
            ("batch_size", batch_size, 4096),
            ("batch_size times the patch's voxel count", batch_size * math.prod(patch_size), 2**28),
            ("steps_per_epoch", steps_per_epoch, 10**6),
            ("patches_per_volume", patches_per_volume, 2**14),
            ("pool_size", pool_size, 2**12),
            ("workers", workers, 256),
        ):
            if value is not None and not 1 <= value <= limit:
                raise BratsError(f"--data.{name} must be from 1 to {limit:,}, got {value:,}.")
        for is_invalid, message in (
            (min(shares) < 0 or not shares[0] * shares[1], "shares must be positive; only test's may be 0"),
            (not 0 <= tumour_share <= 1, "tumour_share must be from 0 to 1"),
            (folds < 2, "folds must be 2 or more"),
            (isinstance(fold, int) and not 0 <= fold < folds, f"fold must be from 0 to {folds - 1}, or all"),
            (fold is not None and split is not None, "fold and --data.split can't be used together"),
            (sampling == "tiles" and not preprocessing.field_of_view, "sampling tiles needs a field_of_view"),
            (
                sampling == "tiles" and (sampler or patches_per_volume),
                "sampling tiles takes no sampler or patches_per_volume",
            ),
            (isinstance(sampler, tio.data.PatchSampler), "sampler must be a class or a functools.partial of one"),
            (pool == "device" and transforms, "transforms run on the host, so --data.pool can't be device"),
        ):
            if is_invalid:
                raise BratsError(f"--data.{message}.")
        self.source = DataSource(root, edition, exclude, cache_dir)
        self.cache, self.stage_dir = Cache(cache_dir), stage_dir
        self.split, self.shares, self.split_seed, self.fold, self.folds = split, shares, split_seed, fold, folds
        self.patch_size, self.dimensions = (1, *patch_size)[-3:], len(patch_size)
        self.batch_size, self.steps_per_epoch = batch_size, steps_per_epoch
        self.sampling, self.tumour_share, self.sampler = sampling, tumour_share, sampler
        self.patches_per_volume, self.pool_size, self.pool = patches_per_volume, pool_size, pool
        self._preprocessing, self.transforms = preprocessing, transforms or []
        self.workers = workers or min(count_usable_cores(), 4)
        self._task, self.input_checks = load_task(task), input_checks
        self.augmentation = Augmentation()  # The model's, once it is attached.
        self.seed: int | None = None
        self.stored_split: Path | None = None  # That of the run which is being resumed.
        self.subsets: dict[str, list[CacheEntry]] = {}
        self.patient_of: dict[str, str] = {}
        self.inherited: list[PatientFingerprint] = []  # The patients that the starting weights have seen.
        self.patch_loader: PatchLoader | None = None

    @cached_property
    def task(self) -> Task:
        """The one given, or else that of the weights which are being fine-tuned, or else the data's own."""
        metadata = self._get_model_metadata()
        return self._task or (Task.from_dict(metadata["task"]) if metadata else detect_task(self.source))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return self._preprocessing.resolve(self.task)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """A patch as the network takes it: (channel, *space)."""
        space = (self.patch_size[0], *(self.preprocessing.resize or self.patch_size[1:]))
        return len(self.preprocessing.modalities or ()), *space[-self.dimensions :]

    @cached_property
    def batch_builder(self) -> BatchBuilder:
        modalities = self.subsets["train"][0].metadata.format.modalities if self.subsets else self.task.modalities
        has_low_resolution = bool(self.augmentation.low_resolution_probability)
        return BatchBuilder(self.patch_size, self.input_shape, self.preprocessing, modalities, has_low_resolution)

    @property
    def has_unknown_labels(self) -> bool:
        editions = {entry.metadata.case.edition for entry in self.subsets["train"]}
        return any(edition and has_unknown_labels(edition, self.task) for edition in editions)

    def load(self, inherited: Sequence[PatientFingerprint] = (), outputs: dict[str, Path] | None = None) -> None:
        """Find, check, cache and split the cases. `inherited` patients only train; `outputs` must avoid the data."""
        if self.seed is None:
            self.seed = torch.initial_seed()
        cases = self._find_labelled_cases(self.task, outputs or {})
        modalities = self.preprocessing.modalities or []
        volume_format = VolumeFormat.for_cases(cases, self.task, modalities)
        subset_of = self._read_given_split(cases)
        cases = [case for case in cases if case.id in subset_of] if subset_of else cases
        accepts_subset = self.augmentation.modality_dropout > 0
        errors = [error for case in cases if (error := find_missing_modalities(case, modalities, accepts_subset))]
        raise_data_errors(errors, _MISSING_MODALITY_ADVICE)

        entries = self.cache.fill(cases, volume_format)
        metadata = [entry.metadata for entry in entries]
        if self.input_checks:
            advice = f"{EXCLUDE_ADVICE} If the scans are right, --data.input_checks false accepts them."
            raise_data_errors(find_implausible_cases(metadata, modalities), advice)
        self.patient_of, self.inherited = group_patients(metadata), list(inherited)
        seen = find_cases_of_patients(metadata, inherited)
        seed = self.seed if self.split_seed is None else self.split_seed
        subset_of = subset_of or splits.draw_split(
            cases, self.patient_of, self.shares, seed, self.fold, self.folds, seen
        )
        splits.validate_split(subset_of, self.patient_of, seen)
        if self.stage_dir:
            entries = Cache(self.stage_dir).stage(entries)
        self.subsets = {name: [e for e in entries if subset_of[e.metadata.case.id] == name] for name in splits.SUBSETS}

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self.augmentation = self._get_model_attribute("augmentation") or self.augmentation
        if self.seed is None and self.trainer:
            self.seed = self.trainer.strategy.broadcast(torch.initial_seed())
        metadata = self._get_model_metadata()
        if not self.subsets:
            self.load(metadata["inherited"] if metadata else ())
        # Weights that were trained on another split are being fine-tuned, and their patients can't be held out.
        if metadata and not self.has_split_of(metadata):
            self.load(get_seen_patients(metadata))

    def teardown(self, stage: str) -> None:
        if self.patch_loader:
            self.patch_loader.close()
        self.patch_loader = None
        vars(self).pop("batch_builder", None)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]

    def get_fingerprints(self, subset: str) -> list[PatientFingerprint]:
        return [create_fingerprint(entry.metadata) for entry in self.subsets[subset]]

    def has_split_of(self, metadata: CheckpointMetadata) -> bool:
        own, stored = self.get_fingerprints("train"), metadata["trained_on"]
        pairs = (own, stored), (self.get_fingerprints("val"), metadata["validated_on"])
        has_same_names = all({p["patient"] for p in first} == {p["patient"] for p in second} for first, second in pairs)
        # Another dataset may number its cases alike. A format-1 checkpoint has no scan fingerprints to tell by.
        scans = [patient["scans"] for patient in stored]
        return has_same_names and (not any(scans) or any(find_matches([p["scans"] for p in own], scans)))

    def get_split_rows(self) -> list[dict[str, str]]:
        ids = [(entry.metadata.case.id, subset) for subset, entries in self.subsets.items() for entry in entries]
        return [{"case": case, "patient": self.patient_of[case], "subset": subset} for case, subset in sorted(ids)]

    def train_dataloader(self) -> PatchLoader:
        if self.patch_loader is None:
            assert self.seed is not None, "setup('fit') has not been called."
            entries = convert_entry_labels(self.subsets["train"], self.task)
            sizes = self.batch_size, self.steps_per_epoch, self.patches_per_volume, self.pool_size
            queue = PatchQueue(entries, self._create_sampler(), *sizes, self.seed, *self._get_rank())
            device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
            self.patch_loader = PatchLoader(
                queue, self.augmentation, self._get_position, device, self.pool, self.workers, self.transforms
            )
        return self.patch_loader

    def val_dataloader(self) -> CaseLoader:
        """While fitting, the split's `val`. Afterwards, the cases that the model was validated on."""
        metadata = self._get_model_metadata()
        if metadata is None or (self.trainer and self.trainer.state.fn == "fit"):
            return self._create_case_loader(convert_entry_labels(self._get_subset("val"), self.task))
        entries = self._select_entries(select_validation_cases)
        return self._create_case_loader(convert_entry_labels(entries, Task.from_dict(metadata["task"])))

    def test_dataloader(self) -> CaseLoader:
        """The labelled cases whose patient the model has never seen. A `split` or `fold` limits them to its `test`."""
        if self._get_model_metadata() is None:
            return self.create_subset_loader("test")
        return self._create_case_loader(self._select_entries(select_unseen_cases, subset="test"))

    def predict_dataloader(self) -> CaseLoader:
        """Every case, labelled or not."""
        segmenter = self._create_segmenter()
        cases = segmenter.find_cases(self.source)
        read_volume = partial(segmenter.read_volume, volume_format=segmenter.get_volume_format(cases))
        return CaseLoader(cases, read_volume, *self._get_rank())

    def create_subset_loader(self, name: str) -> CaseLoader:
        return self._create_case_loader(self._get_subset(name))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return (
            super().transfer_batch_to_device(batch, device, dataloader_idx)
            if not isinstance(batch, CaseBatch | PoolBatch)
            else batch
        )

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, HostBatch | PoolBatch):
            return self.batch_builder.build(batch, bool(self._get_model_attribute("is_compiled")))
        return batch

    def _find_labelled_cases(self, task: Task, outputs: dict[str, Path]) -> list[Case]:
        cases = self.source.find_cases(task)
        paths = {"--data.cache_dir": self.cache.directory, "--data.stage_dir": self.stage_dir, **outputs}
        for option, path in paths.items():
            if path:
                self.source.check_output_outside_dataset(cases, Path(path), option)
        return select_labelled_cases(cases)

    def _read_given_split(self, cases: Sequence[Case]) -> dict[str, str]:
        """The subsets that a file gives. Empty if they are to be drawn."""
        if self.split:
            subset_of = splits.apply_split(Path(self.split), cases, parse_names(self.source.exclude))
        elif (subset_of := splits.get_manifest_split(cases)) and self.fold is not None:
            raise BratsError("--data.fold can't be used with a manifest that has subsets.")
        if self.stored_split:
            stored = splits.apply_split(self.stored_split, cases, excluded=())
            if subset_of and (changed := [case for case, subset in stored.items() if subset_of.get(case) != subset]):
                raise BratsError(
                    f"The run was started with another split, {self.stored_split}, which differs in "
                    f"{format_names(changed)}. Restore those subsets, or choose another --run_dir."
                )
            subset_of = stored
        path = self.stored_split or self.split
        if path and (unlisted := [case.id for case in cases if case.id not in subset_of]):
            count = format_count(len(unlisted), "case")
            logger.info(f"Leaving out {count} that {path} doesn't list: {format_names(unlisted)}.")
        return subset_of

    def _select_entries(self, select_cases: CaseSelector, subset: str | None = None) -> list[CacheEntry]:
        """Those that a trained model may be scored on, within `subset` if the split is not a default one."""
        segmenter = self._create_segmenter()
        cases = self._find_labelled_cases(segmenter.task, {})
        volume_format = segmenter.get_volume_format(cases)
        if subset and (self.split or self.fold is not None or splits.get_manifest_split(cases)):
            cases = [entry.metadata.case for entry in self._get_subset(subset)]
        entries = {entry.metadata.case.id: entry for entry in self.cache.fill(cases, volume_format)}
        selected = select_checked_cases(segmenter, [entry.metadata for entry in entries.values()], select_cases)
        return [entries[case.id] for case in selected]

    def _create_segmenter(self) -> Segmenter:
        return self._get_model_attribute("create_segmenter")()

    def _get_subset(self, name: str) -> list[CacheEntry]:
        if not self.subsets:
            self.load()
        if not self.subsets[name]:
            raise BratsError(f"The split has no {name} cases.")
        return self.subsets[name]

    def _create_sampler(self) -> OriginSampler:
        if self.sampler:
            return TorchioSampler(self.patch_size, self.preprocessing, self.sampler)
        if self.sampling == "tiles":
            return TileSampler(self.patch_size, self.preprocessing)
        return TumourSampler(self.patch_size, self.preprocessing, self.tumour_share)

    def _create_case_loader(self, entries: Sequence[CacheEntry]) -> CaseLoader:
        entries_by_id = {entry.metadata.case.id: entry for entry in entries}
        cases = [entry.metadata.case for entry in entries]
        return CaseLoader(cases, lambda case: entries_by_id[case.id].read_volume(), *self._get_rank())

    def _get_model_attribute(self, name: str) -> Any:
        return getattr(self.trainer.lightning_module, name, None) if self.trainer else None

    def _get_model_metadata(self) -> CheckpointMetadata | None:
        """That of a trained model."""
        metadata = self._get_model_attribute("metadata")
        return metadata if metadata and metadata["trained_on"] else None

    def _get_rank(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _get_position(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 0
        epoch = 0 if self.trainer.overfit_batches else self.trainer.current_epoch  # type: ignore[attr-defined]
        return epoch, self.trainer.fit_loop.batch_idx + 1


def convert_entry_labels(entries: Sequence[CacheEntry], task: Task) -> list[CacheEntry]:
    """Entries whose volumes have the labels of `task`, instead of their edition's."""
    editions = {entry.metadata.case.edition for entry in entries}
    tables = {e: create_label_table(e.task, task, mark_partial=True) if e else None for e in editions}
    return [replace(entry, label_table=tables[entry.metadata.case.edition]) for entry in entries]
