"""The one LightningModule, for every network, loss and dimension."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import nibabel as nib
import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from brats_lightning.datasets.labels import PARTIAL, create_label_table, read_labels
from brats_lightning.datasets.volume import Volume
from brats_lightning.imaging.boxes import find_bounding_box, pad_crop, unite_boxes
from brats_lightning.inference import loading
from brats_lightning.inference.label_codec import LabelCodec
from brats_lightning.inference.module_specs import ModuleSpec
from brats_lightning.inference.pipeline import gather_lists
from brats_lightning.inference.prediction import Prediction, decode_prediction
from brats_lightning.inference.predictor import Predictor
from brats_lightning.inference.scoring import score_prediction
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.inference.sliding_window import SlidingWindowInferer
from brats_lightning.losses import CrossEntropyLoss, HybridLoss, compute_supervised_loss
from brats_lightning.metrics.metric import RegionOverlap, count_overlap
from brats_lightning.metrics.scores import ScoreRow
from brats_lightning.metrics.summary import compute_means
from brats_lightning.networks.base import UNet, get_heads
from brats_lightning.runs.checkpoint import METADATA_KEY, CheckpointMetadata, read_checkpoint, upgrade_checkpoint
from brats_lightning.runtime.devices import choose_precision, use_channels_last
from brats_lightning.task import Outputs
from brats_lightning.training.compilation import release_compiled_graphs
from brats_lightning.training.data.augmentation import Augmentation
from brats_lightning.training.data.batches import Batch
from brats_lightning.training.data.datamodule import BratsDataModule
from brats_lightning.training.data.loaders import CaseBatch
from brats_lightning.training.factories import OptimizerFactory
from brats_lightning.training.hyperparameters import describe_arguments, infer_specs, restore_arguments
from brats_lightning.training.metadata import create_metadata
from brats_lightning.training.network_probe import THIN_CONVOLUTION_MESSAGE, probe_network
from brats_lightning.training.optimization import DEFAULT_DECAY, DEFAULT_WARMUP, Optimization
from brats_lightning.training.progress import TrainingProgress, log_epoch_values
from brats_lightning.training.startup_check import run_startup_check
from brats_lightning.training.throughput import ThroughputMonitor
from brats_lightning.utils.errors import BratsError, DataError
from brats_lightning.utils.logging import logger

_TRAIN_METRICS_INTERVAL = 20


class CasePrediction(NamedTuple):
    """What `Trainer.predict` returns for a case: its id, and the mask that `brats predict` would write."""

    case: str
    mask: nib.Nifti1Image


def resolve_outputs(loss: object, stated: Outputs | None) -> Outputs:
    """What the channels mean for a loss, or for its class."""
    declared = getattr(loss, "outputs", None)
    if declared and stated and declared != stated:
        raise BratsError(f"--model.outputs is {stated}, but the loss works on {declared}.")
    if (outputs := declared or stated) is None:
        raise BratsError("Say what your loss works on: --model.outputs regions (sigmoids) or classes (a softmax).")
    return outputs


class SegmentationModule(LightningModule):
    """Trains a network on patches, and validates, tests and predicts on whole cases.

    Args:
        network: Any `nn.Module` from images to logits of the same size, or to several for deep supervision.
        loss: Any `nn.Module` from logits and targets of one shape to a number.
        outputs: Whether the loss works on the task's `regions` or `classes`. Needed only for a loss of your own.
        optimizer: The optimiser's class, with any arguments but the next two.
        learning_rate: The peak learning rate.
        weight_decay: The optimiser's weight decay.
        warmup: The fraction of training over which the learning rate rises.
        decay: The fraction of training, at its end, over which the learning rate falls linearly to 0.
        lr_scheduler: A scheduler to use instead of `warmup` and `decay`. It is stepped after every step.
        augmentation: The random transforms of each patch.
        windows: How the network is applied to a whole case.
        cleanup: When predicting, remove the components that the network is unsure of.
        paper2d_scores: Also write the 2D paper's own measures, in files of their own.
        compile: Train through `torch.compile`. By default, only on a GPU.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module,
        outputs: Outputs | None = None,
        optimizer: OptimizerFactory = torch.optim.AdamW,
        learning_rate: float = 1e-3,
        weight_decay: float = 1e-2,
        warmup: float = DEFAULT_WARMUP,
        decay: float = DEFAULT_DECAY,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        augmentation: Augmentation = Augmentation(),  # noqa: B008
        windows: SlidingWindowInferer = SlidingWindowInferer(),  # noqa: B008
        cleanup: bool = True,
        paper2d_scores: bool = False,
        compile: bool | None = None,
    ) -> None:
        super().__init__()
        self.network, self.loss, self.outputs = network, loss, resolve_outputs(loss, outputs)
        if paper2d_scores and self.outputs != "classes":
            raise BratsError("--model.paper2d_scores needs a loss on the classes.")
        if isinstance(network, UNet) and self.outputs == "classes":
            network.initialize_background_class()
        use_channels_last(network)
        self.optimization = Optimization(optimizer, learning_rate, weight_decay, lr_scheduler, warmup, decay)
        self.augmentation, self.windows = augmentation, windows
        self.cleanup, self.paper2d_scores, self.should_compile = cleanup, paper2d_scores, compile
        self.metadata: CheckpointMetadata | None = None
        # How a checkpoint rebuilds the network and the loss. If unset, they are inferred from their attributes.
        self.network_spec: ModuleSpec | None = None
        self.loss_spec: ModuleSpec | None = None
        self.is_precision_automatic = False
        self._missing_arguments: list[str] = []
        self._has_unknown_labels = False
        self._compiled_loss: Callable[..., Any] | None = None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: str | torch.device = "cpu", **overrides: Any
    ) -> Self:
        """Rebuild the module from any checkpoint of ours. `overrides` replace the constructor's stored arguments."""
        path = Path(checkpoint_path)
        checkpoint = read_checkpoint(path)
        metadata: CheckpointMetadata = checkpoint[METADATA_KEY]
        stored = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        arguments, missing = restore_arguments(stored, loading.find_configured_modules(path))
        arguments |= {name: metadata[name] for name in ("outputs", "paper2d_scores")}  # type: ignore[literal-required]
        arguments = {"windows": SlidingWindowInferer(**metadata["windows"]), **arguments, **overrides}
        if "network" not in arguments:
            arguments["network"] = loading.build_network(metadata, path)
        arguments.setdefault("loss", HybridLoss() if metadata["outputs"] == "regions" else CrossEntropyLoss())
        module = cls(**arguments)
        loading.warn_if_unfinished(path, checkpoint)
        loading.load_weights(module.network, checkpoint, path)
        module.metadata = metadata | {"windows": asdict(module.windows)}  # type: ignore[assignment]
        module.network_spec = None if "network" in overrides else metadata["network"]
        module._missing_arguments = [name for name in missing if name not in overrides]
        if "loss" not in (*missing, *overrides):
            module.loss_spec = stored["loss"]
            module.load_state_dict(checkpoint["state_dict"])  # The loss may have buffers.
        return module.to(map_location)

    @property
    def is_compiled(self) -> bool:
        return self._compiled_loss is not None

    @property
    def predictor(self) -> Predictor:
        assert self.metadata is not None, "The module has not been set up."
        return Predictor(self.network, self.metadata)

    def create_segmenter(self) -> Segmenter:
        options = {"precision": self.trainer.precision, "input_checks": self._get_datamodule().input_checks}
        return Segmenter([self.predictor], device=self.device, **options)  # type: ignore[arg-type]

    def forward(self, image: Tensor) -> Any:
        return self.network(image)

    def configure_callbacks(self) -> list[Callback]:
        if any(isinstance(callback, TrainingProgress) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            return []
        return [TrainingProgress(), ThroughputMonitor()]

    def setup(self, stage: str) -> None:
        data = self._get_datamodule()
        device_type = self.trainer.strategy.root_device.type
        precision = choose_precision(device_type, self.trainer.precision)
        if stage != "fit" and self.metadata:  # A trained model keeps its own preprocessing.
            return
        probe = probe_network(self.network, data.input_shape, data.task, self.outputs)
        if stage == "fit":
            if self._missing_arguments:
                names = " and ".join(f"`{name}`" for name in self._missing_arguments)
                raise BratsError(f"The checkpoint doesn't hold {names}. To train, pass that to load_from_checkpoint.")
            if probe.has_thin_convolution and device_type == "cpu" and precision == "bf16-mixed":
                raise BratsError(THIN_CONVOLUTION_MESSAGE)
            if self.metadata:
                loading.check_same_channels(self.metadata, data.task, data.preprocessing, "The model")
            self._progress = next(c for c in self.trainer.callbacks if isinstance(c, TrainingProgress))  # type: ignore[attr-defined]
            self._progress.read_limits(self.trainer)
            if self.optimization.needs_limit and not self._progress.has_limit(self.trainer):
                raise BratsError("The learning-rate schedule needs one of max_epochs, max_steps or max_time.")
            self._has_unknown_labels = data.has_unknown_labels
        self.codec = LabelCodec(data.task, self.outputs)
        infer_specs(self, probe.shape)
        self.metadata = create_metadata(self, data, is_training=stage == "fit")
        self.save_hyperparameters(describe_arguments(self))

    def on_fit_start(self) -> None:
        self.train_metrics = RegionOverlap(self.codec.task, case_count=1).to(self.device)
        should_compile = self.should_compile
        if should_compile is None:  # SyncBatchNorm would split the graph at every layer.
            has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.modules())
            should_compile = self.device.type == "cuda" and not has_sync_norm
        self._compiled_loss = run_startup_check(self, self._get_datamodule(), should_compile)

    def teardown(self, stage: str) -> None:
        if self._compiled_loss:
            self._compiled_loss = None
            release_compiled_graphs()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = self.metadata
        if "callbacks" not in checkpoint:  # For weights alone Lightning skips the hook that stores the averaged ones.
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, WeightAveraging):
                    callback.on_save_checkpoint(self.trainer, self, checkpoint)
            for key in ("current_model_state", "averaging_state"):
                checkpoint.pop(key, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, str(self.trainer.ckpt_path))
        stored: CheckpointMetadata = checkpoint[METADATA_KEY]
        if self.trainer.state.fn != "fit":
            self.metadata = stored
            return
        data = self._get_datamodule()
        loading.check_same_channels(stored, data.task, data.preprocessing, "The checkpoint")
        if not data.stored_split and not data.has_split_of(stored):
            data.load(stored["inherited"])
            if not data.has_split_of(stored):
                raise BratsError("The checkpoint was trained on another split, so resuming it would leak patients.")
        data.inherited = stored["inherited"]
        self.metadata = create_metadata(self, data, is_training=True)
        for state in checkpoint.get("optimizer_states", ()):
            self.optimization.align_stored_state(state, self.get_trainable_weights())

    def create_optimizer(self) -> Optimizer:
        return self.optimization.create_optimizer(self.get_trainable_weights())

    def configure_optimizers(self) -> Any:
        optimizer = self.create_optimizer()
        scheduler = self.optimization.create_scheduler(optimizer, lambda: self._progress.get_fraction(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning refuses to clip for a fused optimiser, whose gradients it leaves scaled."""
        if not gradient_clip_val:
            return
        plugin = self.trainer.precision_plugin
        if (scaler := getattr(plugin, "scaler", None)) and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)
        clip = plugin.clip_grad_by_value if gradient_clip_algorithm == "value" else plugin.clip_grad_by_norm
        clip(optimizer, gradient_clip_val)

    def compute_loss(self, image: Tensor, labels: Tensor, should_count: bool) -> tuple[Tensor, Any]:
        """The loss and, if `should_count`, the overlap counts. This is what gets compiled."""
        heads = get_heads(self.network(image), image.ndim)
        loss = compute_supervised_loss(partial(self._apply_loss, self.codec, self._has_unknown_labels), heads, labels)
        if not should_count:
            return loss, None
        prediction = self.codec.decode_labels(self.codec.compute_probabilities(heads[0].detach().contiguous()))
        if self._has_unknown_labels:
            prediction, labels = self.codec.resolve_unknown_voxels(prediction, labels)
        return loss, count_overlap(prediction, labels, self.codec.task)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        should_count = batch_idx % _TRAIN_METRICS_INTERVAL == 0
        if self._compiled_loss:  # It always counts, which needs no second graph.
            torch.compiler.cudagraph_mark_step_begin()
            loss, overlap = self._compiled_loss(*batch, True)
        else:
            loss, overlap = self.compute_loss(*batch, should_count)
        if should_count:
            self.train_metrics.update(overlap, batch.labels.numel())
        return loss

    def on_train_epoch_end(self) -> None:
        if self.train_metrics.update_called:
            scores = self.train_metrics.compute()
            log_epoch_values(self, {f"train/{name}": scores[name] for name in ("dice", "iou", "accuracy")})
            self.train_metrics.reset()

    def validate_volume(self, volume: Volume) -> tuple[Tensor, Prediction]:
        """The loss, and the prediction without clean-up."""
        predictor = self.predictor
        logits, labels = predictor.compute_logits(volume, self.device), predictor.crop_labels(volume, self.device)
        loss = self._apply_loss(predictor.codec, bool(labels.max() >= PARTIAL), logits, labels)
        return loss, decode_prediction(predictor.compute_probabilities(logits, volume), volume, predictor.codec)

    def on_validation_start(self) -> None:
        case_count = len(self.trainer.val_dataloaders.cases)  # type: ignore[union-attr]
        self.val_metrics = RegionOverlap(self.predictor.task, case_count).to(self.device)
        self._val_loss_sum_and_count = torch.zeros(2, device=self.device)

    def validation_step(self, batch: CaseBatch) -> dict[str, Any] | None:
        if batch.volume is None:
            return None
        loss, prediction = self.validate_volume(batch.volume)
        self._val_loss_sum_and_count[0] += loss
        self._val_loss_sum_and_count[1] += 1
        label_maps = (torch.from_numpy(array).to(self.device) for array in _crop_label_maps(prediction))
        overlap = count_overlap(*self.predictor.codec.resolve_unknown_voxels(*label_maps), prediction.task)
        self.val_metrics.update(overlap, math.prod(batch.volume.metadata.grid.shape), batch.index)
        return {"prediction": prediction}

    def on_validation_epoch_end(self) -> None:
        loss_sum, case_count = self.trainer.strategy.reduce(self._val_loss_sum_and_count, reduce_op="sum").tolist()
        scores = {} if "loss" in self._missing_arguments else {"loss": loss_sum / case_count}
        log_epoch_values(self, {f"val/{name}": value for name, value in (scores | self.val_metrics.compute()).items()})

    def on_test_start(self) -> None:
        self.test_rows: list[ScoreRow] = []  # Afterwards, the rows of a score file, from all ranks.

    def test_step(self, batch: CaseBatch) -> None:
        if batch.volume is not None:
            self.test_rows += score_prediction(self.create_segmenter().predict(batch.volume))

    def on_test_epoch_end(self) -> None:
        self.test_rows = sorted(gather_lists(self.test_rows), key=lambda row: row["case"])
        means = compute_means(self.test_rows).items()
        log_epoch_values(self, {f"test/{name}": mean for name, mean in means})

    def predict_step(self, batch: CaseBatch) -> CasePrediction | tuple[()]:
        segmenter, error = self.create_segmenter(), batch.error
        try:
            if batch.volume is not None:
                segmenter.check_prediction(prediction := segmenter.predict(batch.volume))
                return CasePrediction(prediction.metadata.case.id, segmenter.create_mask(prediction))
        except DataError as refusal:
            error = refusal
        if error:
            logger.error(f"No mask: {error}")
        return ()

    def _apply_loss(self, codec: LabelCodec, has_unknown_labels: bool, logits: Tensor, labels: Tensor) -> Tensor:
        if has_unknown_labels:
            return self.loss(*codec.mask_unknown_voxels(logits, labels))
        return self.loss(logits, codec.encode_targets(labels))

    def _get_datamodule(self) -> BratsDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, BratsDataModule):
            raise BratsError("SegmentationModule needs datamodule=BratsDataModule(...).")
        return data

    def get_trainable_weights(self) -> list[Tensor]:
        return [weight for weight in self.parameters() if weight.requires_grad]


def _crop_label_maps(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    """The predicted and the true labels at the file's voxel size, within the box that either marks."""
    case, predicted, target = prediction.metadata.case, prediction.raw_labels, prediction.volume.labels
    assert target is not None and case.label and case.edition
    if prediction.metadata.is_resampled:
        file_labels, grid = read_labels(case.label, case.edition)
        table = create_label_table(case.edition.task, prediction.task, mark_partial=True)
        target = grid.to_canonical(file_labels if table is None else table[file_labels])
        predicted = pad_crop(predicted, prediction.origin, target.shape)
    box = unite_boxes(map(find_bounding_box, (predicted, target)))
    return predicted[box].copy(), target[box].copy()
