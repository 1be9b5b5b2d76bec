"""Before the first epoch: a real training step and a whole-case validation, and compiling if they agree with it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from brats_lightning.training.compilation import compile_verified, release_compiled_graphs, summarize_error
from brats_lightning.training.data.datamodule import BratsDataModule, convert_entry_labels
from brats_lightning.training.network_probe import evaluation_mode
from brats_lightning.utils.errors import BratsError
from brats_lightning.utils.logging import logger

if TYPE_CHECKING:
    from brats_lightning.training.module import SegmentationModule

# Rounding in 16 bits moves the gradient of an untrained network by tens of percent. Wrong code moves it by more.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.02, 0.6
_FP16_LOSS_SCALE = 2.0**12


def run_startup_check(
    module: SegmentationModule, data: BratsDataModule, should_compile: bool
) -> Callable[..., Any] | None:
    """Returns the compiled `module.compute_loss`, if it is to be used. The module's state is left as it was."""
    trainer = module.trainer
    example = move_data_to_device(data.train_dataloader().load_example(), module.device)
    batch = data.batch_builder.build(example, should_compile=False)
    weights = module.get_trainable_weights()
    loss_scale = _FP16_LOSS_SCALE if trainer.precision == "16-mixed" else 1.0

    def compute_gradients(compute_loss: Callable[..., Any]) -> tuple[Tensor, tuple[Any, ...]]:
        torch.cuda.empty_cache()  # CUDA graphs can't use the blocks that eager mode has cached.
        torch.manual_seed(0)
        if should_compile:  # It imports Inductor, which takes seconds.
            torch.compiler.cudagraph_mark_step_begin()
        with trainer.precision_plugin.train_step_context():
            loss, _ = compute_loss(*batch, True)
        # Unlike `backward`, this doesn't start DDP's reduction.
        return loss.detach(), torch.autograd.grad(loss * loss_scale, weights, allow_unused=True)

    def evaluate(compute_loss: Callable[..., Any]) -> list[Tensor]:
        loss, gradients = compute_gradients(compute_loss)
        return [loss, torch.cat([g.flatten().nan_to_num(0, 0, 0) for g in gradients if g is not None])]

    def validate_largest_case() -> None:
        entry = max(convert_entry_labels(data.subsets["val"], data.task), key=lambda entry: math.prod(entry.shape))
        with evaluation_mode(module), trainer.precision_plugin.val_step_context():
            module.validate_volume(entry.read_volume())

    with _restore_state(module), _explain_failure("A training step", "--model.network and --model.loss"):
        loss, gradients = compute_gradients(module.compute_loss)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = None if gradient is None else torch.empty_like(weight).copy_(gradient)
        _require_used_weights(module)
        module.create_optimizer().step(lambda: loss)  # type: ignore[arg-type, return-value]
        del gradients, gradient
    with _explain_failure("Validating a whole case", "--model.windows"):
        validate_largest_case()
    if not should_compile:
        return None

    logger.info("Compiling the network and the loss. The first time, that takes a minute or two.")
    # A replay overwrites the gradients of the one before, so they can't accumulate.
    use_cuda_graphs = module.device.type == "cuda" and trainer.accumulate_grad_batches == 1
    with _restore_state(module):
        tolerances = _LOSS_TOLERANCE, _GRADIENT_TOLERANCE
        compiled = compile_verified(module.compute_loss, "training step", evaluate, tolerances, use_cuda_graphs)
    if compiled != module.compute_loss and use_cuda_graphs:
        try:
            validate_largest_case()
        except torch.OutOfMemoryError:
            logger.info(
                "The training step runs uncompiled, because its CUDA graphs leave too little memory for validation."
            )
            compiled = module.compute_loss
        if compiled == module.compute_loss:
            release_compiled_graphs()
    return None if compiled == module.compute_loss else compiled


def _require_used_weights(module: SegmentationModule) -> None:
    unused = [name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None]
    if unused and not getattr(module.trainer.strategy.model, "find_unused_parameters", True):
        raise BratsError(
            f"The weight {unused[0]} doesn't affect the loss, which DDP doesn't allow. "
            "Pass --trainer.strategy ddp_find_unused_parameters_true."
        )


@contextmanager
def _restore_state(module: SegmentationModule) -> Iterator[None]:
    state = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
    try:
        yield
    finally:
        module.zero_grad()
        module.load_state_dict(state)


@contextmanager
def _explain_failure(action: str, options: str) -> Iterator[None]:
    try:
        yield
    except BratsError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BratsError(f"{action} failed in the start-up check. Check {options}. {summarize_error(error)}") from error
