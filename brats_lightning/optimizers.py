"""The Muon optimiser, for convolutional networks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from brats_lightning.runtime.devices import choose_precision

_MOMENTUM = 0.95
# A kernel with fewer input channels is an input layer, or too thin for orthogonalisation to help.
_MIN_INPUT_CHANNELS = 5


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the hidden convolutions, and fused AdamW for the rest, at one learning rate.

    `torch.optim.Muon` takes only matrices, one at a time, and always works in bf16, which many CPUs have to emulate.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-3, weight_decay: float = 1e-2) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, fused=True)
        self._updaters: dict[tuple[int, ...], _KernelUpdater] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._updaters = {}  # They hold the momenta that the loaded state replaces.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {}
        for group in self.param_groups:
            if kernels := [weight for weight in group["params"] if weight.grad is not None and _is_hidden(weight)]:
                key = tuple(map(id, kernels))
                if key not in self._updaters:
                    self._updaters[key] = _KernelUpdater(kernels, [self.state[weight] for weight in kernels])
                # A GradScaler sets these two on a fused optimiser, instead of reading the device.
                scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
                self._updaters[key].step(group["lr"], group["weight_decay"], *scaling)
                for weight in kernels:
                    gradients[weight], weight.grad = weight.grad, None  # AdamW skips a weight without a gradient.
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim > 2 and weight.shape[-1] >= 3 and weight.shape[1] >= _MIN_INPUT_CHANNELS


class _KernelBatch:
    """Kernels with equal row counts, as one stack of matrices. Zero columns as padding don't change the result."""

    def __init__(self, weights: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.weights = weights
        shape = len(weights), len(weights[0]), max(weight[0].numel() for weight in weights)
        self.gradients, self.momenta = weights[0].new_zeros(shape), weights[0].new_zeros(shape)
        self.gradient_views = self._view_as_kernels(self.gradients)
        for state, momentum in zip(states, self._view_as_kernels(self.momenta), strict=True):
            if "momentum" in state:
                momentum.copy_(state["momentum"])
            state |= {"step": torch.zeros(()), "momentum": momentum}  # AdamW loads no state without a step.
        is_bf16_native = choose_precision(weights[0].device.type) == "bf16-mixed"
        self.dtype = torch.bfloat16 if is_bf16_native else torch.float32

    def update(self, learning_rate: Tensor, decay_factor: Tensor, gradient_weight: Tensor) -> None:
        matrices = self.gradients.lerp_(self.momenta.lerp_(self.gradients, gradient_weight), _MOMENTUM)
        matrices = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(
            self.dtype
        )
        for _ in range(5):  # Newton-Schulz iterations, which bring the singular values near 1.
            gram = matrices @ matrices.mT
            matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), matrices, beta=3.4445)
        for weight, update in zip(self.weights, self._view_as_kernels(matrices), strict=True):
            scale = 0.2 * max(len(weight), weight[0].numel()) ** 0.5  # Matches the size of AdamW's usual update.
            weight.mul_(decay_factor).addcmul_(update, learning_rate, value=-scale)

    def _view_as_kernels(self, matrices: Tensor) -> list[Tensor]:
        return [
            matrix[:, : weight[0].numel()].unflatten(1, weight.movedim(1, -1).shape[1:]).movedim(-1, 1)
            for weight, matrix in zip(self.weights, matrices, strict=True)
        ]


class _KernelUpdater:
    """One step for all hidden kernels. On a GPU it is one CUDA graph, so its inputs are tensors at fixed addresses."""

    @torch.no_grad()
    def __init__(self, weights: list[Tensor], states: list[dict[str, Any]]) -> None:
        indices_by_shape = defaultdict(list)
        for index, weight in enumerate(weights):  # On a CPU, padding would cost more than batching saves.
            indices_by_shape[len(weight) if weight.is_cuda else weight.shape].append(index)
        self.batches = [
            _KernelBatch([weights[index] for index in indices], [states[index] for index in indices])
            for indices in indices_by_shape.values()
        ]
        self.learning_rate = weights[0].new_zeros(())
        self.decay_factor = weights[0].new_ones(())
        self.gradient_weight = weights[0].new_full((), 1 - _MOMENTUM)
        self.graph: torch.cuda.CUDAGraph | None = None

    @torch.no_grad()
    def step(
        self, learning_rate: float, weight_decay: float, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        for batch in self.batches:
            for view, weight in zip(batch.gradient_views, batch.weights, strict=True):
                view.copy_(weight.grad)  # type: ignore[arg-type]
        self.learning_rate.fill_(learning_rate)
        self.decay_factor.fill_(1 - learning_rate * weight_decay)
        if found_inf is not None:  # After an overflow, the step must change nothing.
            has_overflow = found_inf.reshape(()) > 0
            self.learning_rate.masked_fill_(has_overflow, 0)
            self.decay_factor.masked_fill_(has_overflow, 1)
            self.gradient_weight.fill_(1 - _MOMENTUM).masked_fill_(has_overflow, 0)
            for batch in self.batches:
                batch.gradients.div_(1 if grad_scale is None else grad_scale).masked_fill_(has_overflow, 0)
        if self.graph:
            self.graph.replay()
            return
        self._update_batches()
        if self.learning_rate.is_cuda:  # Capturing records the kernels without running them.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self._update_batches()

    def _update_batches(self) -> None:
        for batch in self.batches:
            batch.update(self.learning_rate, self.decay_factor, self.gradient_weight)
