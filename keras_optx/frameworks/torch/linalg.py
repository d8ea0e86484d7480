"""Products and decompositions on PyTorch."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_optx.interface.linalg import DROPPED_BITS, LinearAlgebra
from keras_optx.interface.types import Tensor


class TorchLinearAlgebra(LinearAlgebra):
    def bits_dropped_in_products(self) -> int:
        """PyTorch drops no bits by default, but many scripts call `torch.set_float32_matmul_precision`."""
        library = torch.backends.mkldnn if self.backend.is_cpu_only() else torch.backends.cuda
        return DROPPED_BITS.get(library.matmul.fp32_precision, 0)

    def quadratic(self, x: Tensor, b: Any, c: Any) -> Tensor:
        beta, alpha = map(_as_one_number, (b, c))
        if beta is None or alpha is None:
            return super().quadratic(x, b, c)
        return torch.baddbmm(x, x, x, beta=beta, alpha=alpha)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with contextlib.suppress(torch.linalg.LinAlgError):  # It is raised for the whole stack if one matrix fails.
            values, vectors = _decomposed(torch.linalg.eigh, x)
            if vectors.isfinite().all():
                return values, vectors
        values, vectors = zip(*map(_eigh_in_float64, x), strict=True)
        return torch.stack(values), torch.stack(vectors)

    def orthonormal(self, x: Tensor) -> Tensor:
        return _decomposed(torch.linalg.qr, x)[0]

    def sorted_along(self, x: Tensor, keys: Tensor, axis: int) -> Tensor:
        return torch.gather(x, axis, torch.argsort(keys, stable=True).unsqueeze(3 - axis).expand(x.shape))


def _decomposed(decompose: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> Sequence[Tensor]:
    try:
        return decompose(x)
    except NotImplementedError:  # As on Apple's GPUs.
        return [part.to(x.device) for part in decompose(x.cpu())]


def _eigh_in_float64(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Decomposes one matrix again, on the CPU. cuSOLVER can fail on a float32 matrix of low rank."""
    with contextlib.suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(matrix.cpu().double())
        if vectors.isfinite().all():
            return values.to(matrix), vectors.to(matrix)
    warnings.warn(
        f"The optimizer could not decompose a matrix of {len(matrix)} x {len(matrix)}, even in float64. That variable "
        "keeps its last preconditioner, and the others are not affected.",
        stacklevel=1,
    )
    return matrix[0] * torch.nan, matrix * torch.nan


def _as_one_number(x: Any) -> float | None:
    """`x` as a number, if all of its elements are the same and reading them waits for no device."""
    if isinstance(x, float):
        return x
    numbers = set(x.flatten().tolist()) if type(x) is torch.Tensor and x.is_cpu else set()
    return numbers.pop() if len(numbers) == 1 else None
