"""After `brats fit` has trained: score the best checkpoint."""

from lightning.pytorch import Trainer

from brats_lightning.inference.loading import load_predictor
from brats_lightning.inference.scoring import score_cases
from brats_lightning.inference.segmenter import Segmenter
from brats_lightning.metrics.summary import compute_mean_dice, print_scores
from brats_lightning.runs.checkpoint import METADATA_KEY, read_checkpoint, write_checkpoint
from brats_lightning.runs.directory import RunDirectory
from brats_lightning.training.data.datamodule import BratsDataModule
from brats_lightning.training.metadata import create_postprocessing
from brats_lightning.training.module import SegmentationModule
from brats_lightning.training.wandb_logger import RunWandbLogger
from brats_lightning.utils.logging import logger


def finish_run(run: RunDirectory, trainer: Trainer, model: SegmentationModule, data: BratsDataModule) -> None:
    if trainer.is_global_zero:
        _store_postprocessing(run, create_postprocessing(model))
    trainer.strategy.barrier()
    device, predictor = trainer.strategy.root_device, load_predictor(run.best, should_warn=False)
    segmenter = Segmenter([predictor], device=device, precision=trainer.precision, input_checks=data.input_checks)
    loaders = {name: data.create_subset_loader(name) for name in ("val", "test") if data.subsets[name]}
    scores = {
        name: score_cases(segmenter, loader.cases, loader.read_volume, run.get_masks_directory(name))
        for name, loader in loaders.items()
    }
    if not trainer.is_global_zero:
        return

    written = [run.best, run.metrics]
    for name, result in scores.items():
        written += result.write(run.get_scores_path(name))
    for run_logger in trainer.loggers:
        if isinstance(run_logger, RunWandbLogger):
            run_logger.log_results({name: result.rows for name, result in scores.items()}, run.best)
    run.update_state(finished=True)

    if "test" in scores:
        logger.info(f"Validation: mean Dice {compute_mean_dice(scores['val'].rows):.4f}")
        print_scores("Test", scores["test"].rows, written)
    else:
        print_scores("Validation (these cases chose the checkpoint)", scores["val"].rows, written)


def _store_postprocessing(run: RunDirectory, thresholds: dict[str, float] | None) -> None:
    """Checkpoints from before a resume may have had other thresholds."""
    for path in run.best.parent.glob("*.ckpt"):
        checkpoint = read_checkpoint(path)
        if checkpoint[METADATA_KEY]["postprocessing"] != thresholds:
            checkpoint[METADATA_KEY]["postprocessing"] = thresholds
            write_checkpoint(path, checkpoint)
