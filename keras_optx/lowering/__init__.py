"""Runs a program over many tensors, natively or portably, and picks between the two."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from keras_optx.backends import Variable, backend
from keras_optx.lowering.job import Job, Lowering, Runner, Target, Visit
from keras_optx.lowering.portable import PortableLowering, evaluate_uniform
from keras_optx.native.toolchain import NativeUnavailableError

__all__ = [
    "Job",
    "Lowering",
    "Runner",
    "Target",
    "Visit",
    "evaluate_uniform",
    "load_ops",
    "lower",
    "set_lowering",
    "situation",
]

MODES = ("auto", "native", "portable")
Lowered = TypeVar("Lowered")

_chosen_mode: str | None = None
_failed_devices: set[Any] = set()


def set_lowering(mode: str | None) -> None:
    """Chooses how steps run from now on. A step that is already traced keeps its lowering.

    Args:
        mode: `"auto"` runs natively where it can, and otherwise falls back, with one warning if a
            toolchain is missing or broken. `"native"` raises instead of falling back. `"portable"` never
            builds anything. `None` leaves the choice to `KERAS_OPTX_LOWERING`, which defaults to `"auto"`.
    """
    global _chosen_mode
    if mode is not None and mode not in MODES:
        raise ValueError(f"Argument `mode` must be one of {MODES}, or None. Received: mode={mode!r}")
    _chosen_mode = mode


def current_mode() -> str:
    mode = _chosen_mode or os.environ.get("KERAS_OPTX_LOWERING") or "auto"
    if mode not in MODES:
        raise ValueError(f"KERAS_OPTX_LOWERING must be one of {MODES}. Received: {mode!r}")
    return mode


def load_ops() -> None:
    """Builds, if need be, and loads the TensorFlow ops, for a process that runs a graph traced elsewhere."""
    from keras_optx.native import tf_library

    tf_library.load()


@functools.cache
def _native() -> Any:
    if backend.name == "tensorflow":
        from keras_optx.lowering.tf_native import TensorFlowLowering

        return TensorFlowLowering
    if backend.name == "torch":
        from keras_optx.lowering.torch_native import TorchLowering

        return TorchLowering
    return None


def situation() -> tuple[str, str | None]:
    """The mode, and what in the calling context rules out the native lowering. It changes between calls."""
    native = _native()
    return current_mode(), native.obstacle_in_context() if native else f"there is none for {backend.name}"


def lower(build: Callable[[Lowering], Lowered], variables: Sequence[Variable]) -> Lowered:
    """Calls `build` with the best lowering that works for `variables` here."""
    mode, obstacle = situation()
    device = None if obstacle or mode == "portable" else _native().placement(variables)
    if mode == "native":
        if device is None:
            obstacle = obstacle or "the variables are not all on one CPU or one CUDA GPU"
            raise NativeUnavailableError(f"The native lowering was asked for, but {obstacle}.")
        return build(_native().on(device))
    if device is not None and device not in _failed_devices:
        try:
            return build(_native().on(device))
        except NativeUnavailableError as error:
            _failed_devices.add(device)
            warnings.warn(
                f"keras-optx is using its slower, portable lowering. {error}\n"
                "KERAS_OPTX_LOWERING=portable silences this warning.",
                stacklevel=2,
            )
    return build(PortableLowering())
