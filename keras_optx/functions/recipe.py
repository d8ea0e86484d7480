"""One optimizer for a whole run, chosen from the model. `benchmarks/one_line.py` is the evidence for its numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optx.base.optimizer import Optimizer
from keras_optx.interface import Variable, backend
from keras_optx.optimizers.adam import AdamW
from keras_optx.optimizers.muon import Muon
from keras_optx.schedules import WholeRun
from keras_optx.settings import roles
from keras_optx.settings.groups import Group
from keras_optx.settings.hyperparameters import Constant, Flag, check_integer

ByKind = Mapping[str, Sequence[Variable]]

_MUON_RATE = 0.04  # It is a step's largest singular value, and so the same for any width.
_SHORT_RUN = 400  # Updates. A longer one gets a lower rate.
_DECAY_IN_A_RUN = 1.5  # The peak rate times the decay times the updates.
_HEAD_SHARE = 0.3

# A pretrained model's rate, as a share of the size of its weights. Batch normalization makes up for far larger steps.
_RELATIVE_RATE, _RELATIVE_RATE_WITH_BATCH_NORM = 1e-3, 2e-2
_RATE_FOR_NEW_PARTS, _MOST_AHEAD = 2e-3, 10.0  # A head and LoRA's factors get that rate, or that many times the rest's.


class _Recipe(NamedTuple):
    cls: type[Optimizer]
    peak: float
    options: dict[str, Any]
    groups: list[Group]


def recommended(
    model: keras.Model, steps: int, *, learning_rate: float | None = None, pretrained: bool = False, **options: Any
) -> Optimizer:
    """An optimizer that needs no tuning, with its schedule, for one run of training.

    From scratch it is `Muon`, and for a pretrained model `AdamW`. The rate rises for 5% of the run, holds for 25%, and
    falls linearly to 0. Its `summary()` shows what was chosen.

    Args:
        model: A built model. Freeze its layers, or enable LoRA, first.
        steps: The number of batches in the whole run, over all epochs, also under `gradient_accumulation_steps`.
        learning_rate: The schedule's peak. By default it follows from the model and the length of the run.
        pretrained: Whether the model starts from trained weights, which a rate for training from scratch would undo.
        **options: Any other arguments of that class, which replace those chosen here. Your `groups` come before these.
    """
    steps = check_integer(steps, "steps", 1)
    peak = None if learning_rate is None else Constant("(0, inf)").check(learning_rate, "learning_rate")
    by_kind = _trained_by_kind(model)
    accumulated = options.get("gradient_accumulation_steps")
    updates = max(
        steps // (1 if accumulated is None else check_integer(accumulated, "gradient_accumulation_steps", 2)), 1
    )
    is_pretrained = Flag().check(pretrained, "pretrained")
    recipe = (_fine_tuning if is_pretrained else _from_scratch)(model, by_kind, updates, peak)
    given = options.pop("groups", None) or []
    groups = [*given, *recipe.groups] if isinstance(given, list | tuple) else given
    optimizer = recipe.cls(WholeRun(recipe.peak, steps), **recipe.options | options, groups=groups)
    optimizer.exclude_from_weight_decay(roles.role("bias", "norm", "embedding", "other"))
    return optimizer.bind(model)


def _trained_by_kind(model: keras.Model) -> ByKind:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Argument `model` must be a Keras model. Received: model={model!r}")
    if not model.trainable_variables:
        cure = (
            "Unfreeze some layers" if model.weights else "Build it first, by calling it on a batch or with an `Input`"
        )
        raise ValueError(f"Argument `model` has no trainable variables. {cure}.")
    known, by_kind = roles.of_model(model), dict[str, list[Variable]]()
    for variable in model.trainable_variables:
        by_kind.setdefault((known.get(backend.identity(variable)) or roles.guess(variable)).kind, []).append(variable)
    return by_kind


def _for_length(updates: int) -> float:
    return min(_SHORT_RUN / updates, 1) ** (1 / 3)


def _heads(by_kind: ByKind, multiplier: float) -> list[Group]:
    return [Group(roles.role("head"), name="heads", lr_multiplier=multiplier)] if "head" in by_kind else []


def _from_scratch(model: keras.Model, by_kind: ByKind, updates: int, peak: float | None) -> _Recipe:
    peak = peak or _MUON_RATE * _for_length(updates)
    is_narrow = backend.linalg.has_bfloat16_products() and all(v.dtype != "float64" for v in model.trainable_variables)
    options = {
        "flatten": True,
        "scale_mode": "aspect",
        "momentum": 0.85,
        "polar_express": True,
        "ns_steps": 4,
        "product_dtype": "bfloat16" if is_narrow else None,
        "weight_decay": _DECAY_IN_A_RUN / (peak * max(updates, _SHORT_RUN)),
        "adam_lr_ratio": 0.4,
        "adam_beta_2": 0.99,
        "adam_weight_decay": None,
    }
    groups = _heads(by_kind, _HEAD_SHARE)
    if complex_ones := [variable for variable in model.trainable_variables if variable.dtype.startswith("complex")]:
        groups.insert(0, Group(complex_ones, name="complex", role="other"))
    return _Recipe(Muon, peak, options, groups)


def _fine_tuning(model: keras.Model, by_kind: ByKind, updates: int, peak: float | None) -> _Recipe:
    factors = [variable for variable in model.trainable_variables if _is_of_lora(variable)]
    kernels = [variable for variable in by_kind.get("matrix", ()) if not _is_of_lora(variable)]
    peak = peak or _rate_for_pretrained(model, kernels) * _for_length(updates)
    groups = []
    if kernels and (ahead := min(_RATE_FOR_NEW_PARTS / peak, _MOST_AHEAD)) > 1:
        groups = _heads(by_kind, ahead) + ([Group(factors, name="lora", lr_multiplier=ahead)] if factors else [])
    return _Recipe(AdamW, peak, {"weight_decay": 0.1, "beta_2": 0.99}, groups)


def _is_of_lora(variable: Variable) -> bool:
    return variable.name.startswith("lora_")


def _rate_for_pretrained(model: keras.Model, kernels: Sequence[Variable]) -> float:
    arrays = (np.abs(backend.to_numpy(kernel)).astype("float32") for kernel in kernels)
    if not (sizes := [float(np.sqrt(np.mean(array**2))) for array in arrays if array.any()]):
        return _RATE_FOR_NEW_PARTS
    has_batch_norm = 2 * len(roles.trained_batch_norms(model)) >= len(kernels)
    rate = float(np.median(sizes)) * (_RELATIVE_RATE_WITH_BATCH_NORM if has_batch_norm else _RELATIVE_RATE)
    return float(f"{rate:.2g}")  # Machines round the sums differently, and each should get the same rate.
