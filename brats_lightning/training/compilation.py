"""`torch.compile`, used only where it reproduces the eager result."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from brats_lightning.utils.logging import logger


def compile_verified[F: Callable[..., Any]](
    function: F,
    name: str,
    evaluate: Callable[[F], Sequence[Tensor]],
    tolerances: Sequence[float],
    use_cuda_graphs: bool = False,
) -> F:
    """The compiled `function`, or `function` itself if compiling fails or changes a result by more than its tolerance.

    `evaluate` calls its argument on an example. Each tolerance bounds the relative L2 error of one of its results.
    """
    expected = [result.detach().cpu().float() for result in evaluate(function)]
    # With `fallback_random`, dropout draws from the same generator as in eager mode.
    options = {"triton.cudagraphs": use_cuda_graphs, "fallback_random": True}
    try:
        compiled: Any = torch.compile(function, dynamic=False, options=options)  # type: ignore[arg-type]
        for _ in range(3 if use_cuda_graphs else 1):  # A CUDA graph warms up, is recorded, and then replays.
            for result, reference, tolerance in zip(evaluate(compiled), expected, tolerances, strict=True):
                difference = result.detach().cpu().float() - reference
                if not (error := difference.norm() / reference.norm().clamp(min=1e-12)) <= tolerance:
                    raise ArithmeticError(f"its result differs from the eager one by {error:.1%}")
        return compiled
    except Exception as error:  # Compilers, drivers and users' networks each raise their own types.
        logger.info(f"The {name} runs uncompiled, and more slowly. torch.compile failed: {summarize_error(error)}")
    release_compiled_graphs()
    return function


def release_compiled_graphs() -> None:
    """Return the memory that CUDA graphs hold."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def summarize_error(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join([f"{type(error).__name__}:", *lines[:2]])[:400]
