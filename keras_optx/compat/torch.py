"""`torch.optim`, without `params`.

`weight_decay` is coupled, except in `AdamW`, `Adafactor` and `Muon`. `foreach`, `fused` and `capturable` are accepted
and ignored.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.compat.translate import AnyOptimizer, Their, build, without_params
from keras_optx.optimizers import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    lbfgs,
    muon,
    nadam,
    orthogonal,
    radam,
    rmsprop,
    sgd,
)
from keras_optx.settings.hyperparameters import Choice, Flag, Number

_IGNORED = ("foreach", "fused", "capturable")


def _build(cls: type[AnyOptimizer], given: dict[str, Any], lr: Any, **arguments: Any) -> AnyOptimizer:
    given = {name: value for name, value in given.items() if name not in _IGNORED}
    if given.pop("differentiable", False):
        raise ValueError("Argument `differentiable` must be False: no gradient flows through a step.")
    if Flag().check(given.pop("maximize", False), "maximize"):
        arguments["gradient_scale"] = Their("maximize", -1.0)
    return build(cls, given, learning_rate=Their("lr", lr), **arguments)


def moments(betas: Sequence[Any], eps: Any) -> dict[str, Their]:
    return _spread("betas", betas, "beta_1", "beta_2") | {"epsilon": Their("eps", eps)}


def _spread(name: str, values: Sequence[Any], *ours: str) -> dict[str, Their]:
    if not isinstance(values, list | tuple) or len(values) != len(ours):
        wanted = "a pair" if len(ours) == 2 else "a triple"
        raise ValueError(f"Argument `{name}` must be {wanted}. Received: {name}={values!r}")
    return {own: Their(f"{name}[{i}]", values[i]) for i, own in enumerate(ours)}


def _decay(weight_decay: Any, is_decoupled: bool = False) -> dict[str, Their]:
    return {"weight_decay" if is_decoupled else "l2": Their("weight_decay", weight_decay)}


@without_params
def SGD(
    lr: Any = 1e-3,
    momentum: Any = 0,
    dampening: float = 0,
    weight_decay: Any = 0,
    nesterov: bool = False,
    **kwargs: Any,
) -> sgd.SGD:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError("Argument `nesterov` needs a `momentum` and no `dampening`, as in PyTorch.")
    buffer = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov, "momentum_mode": "gradient"}
    return _build(sgd.SGD, kwargs, lr, **buffer, **_decay(weight_decay))


@without_params
def Adam(
    lr: Any = 1e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
    **kwargs: Any,
) -> adam.Adam:
    cls = adam.AdamW if decoupled_weight_decay else adam.Adam
    arguments = moments(betas, eps) | _decay(weight_decay, decoupled_weight_decay)
    return _build(cls, kwargs, lr, amsgrad=amsgrad, epsilon_mode="corrected", **arguments)


@without_params
def AdamW(
    lr: Any = 1e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 1e-2,
    amsgrad: bool = False,
    **kwargs: Any,
) -> adam.Adam:
    return Adam(lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **kwargs)


@without_params
def SparseAdam(
    lr: Any = 1e-3, betas: Sequence[Any] = (0.9, 0.999), eps: Any = 1e-8, maximize: bool = False, **kwargs: Any
) -> adam.LazyAdam:
    return _build(adam.LazyAdam, {"maximize": maximize, **kwargs}, lr, **moments(betas, eps))


@without_params
def Adagrad(
    lr: Any = 1e-2,
    lr_decay: float = 0,
    weight_decay: Any = 0,
    initial_accumulator_value: float = 0,
    eps: Any = 1e-10,
    **kwargs: Any,
) -> adagrad.Adagrad:
    decay = Number(fixed=True).check(lr_decay, "lr_decay")
    # As a multiplier, so that the rate itself can still be set or scheduled.
    slowing = {"lr_multiplier": keras.optimizers.schedules.InverseTimeDecay(1.0, 1, decay)} if decay else {}
    return _build(
        adagrad.Adagrad,
        kwargs,
        lr,
        initial_accumulator_value=initial_accumulator_value,
        epsilon=Their("eps", eps),
        epsilon_mode="outside",
        l2=Their("weight_decay", weight_decay),
        **slowing,
    )


@without_params
def Adadelta(lr: Any = 1.0, rho: Any = 0.9, eps: Any = 1e-6, weight_decay: Any = 0, **kwargs: Any) -> adadelta.Adadelta:
    l2 = Their("weight_decay", weight_decay)
    return _build(adadelta.Adadelta, kwargs, lr, rho=rho, epsilon=Their("eps", eps), l2=l2)


@without_params
def RMSprop(
    lr: Any = 1e-2,
    alpha: Any = 0.99,
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    momentum: Any = 0,
    centered: bool = False,
    **kwargs: Any,
) -> rmsprop.RMSprop:
    return _build(
        rmsprop.RMSprop,
        kwargs,
        lr,
        rho=Their("alpha", alpha),
        epsilon=Their("eps", eps),
        epsilon_mode="outside",
        momentum=momentum,
        momentum_mode="gradient",
        centered=centered,
        l2=Their("weight_decay", weight_decay),
    )


@without_params
def NAdam(
    lr: Any = 2e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
    **kwargs: Any,
) -> nadam.Nadam:
    arguments = moments(betas, eps) | _decay(weight_decay, decoupled_weight_decay)
    return _build(nadam.Nadam, kwargs, lr, momentum_decay=momentum_decay, **arguments)


@without_params
def RAdam(
    lr: Any = 1e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    decoupled_weight_decay: bool = False,
    **kwargs: Any,
) -> radam.RAdam:
    arguments = moments(betas, eps) | _decay(weight_decay, decoupled_weight_decay)
    return _build(radam.RAdam, kwargs, lr, sma_threshold=5.0, epsilon_mode="outside", **arguments)


@without_params
def Adamax(
    lr: Any = 2e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    foreach: bool | None = None,
    **kwargs: Any,
) -> adamax.Adamax:
    return _build(adamax.Adamax, kwargs, lr, epsilon_mode="inside", **moments(betas, eps), **_decay(weight_decay))


@without_params
def Adafactor(
    lr: Any = 1e-2,
    beta2_decay: Any = -0.8,
    eps: Sequence[Any] = (None, 1e-3),
    d: Any = 1.0,
    weight_decay: Any = 0.0,
    **kwargs: Any,
) -> adafactor.Adafactor:
    """`eps[0]` defaults to float32's precision, whatever the variables' type."""
    arguments = _spread("eps", eps, "epsilon_1", "epsilon_2") | _decay(weight_decay, True)
    if eps[0] is None:
        arguments["epsilon_1"] = Their("eps[0]", float(np.finfo("float32").eps))
    arguments |= {"beta_2_decay": Their("beta2_decay", beta2_decay), "clip_threshold": Their("d", d)}
    return _build(adafactor.Adafactor, kwargs, lr, epsilon_mode="floor", weight_decay_mode="rule", **arguments)


@without_params
def Muon(
    lr: Any = 1e-3,
    weight_decay: Any = 0.1,
    momentum: Any = 0.95,
    nesterov: bool = True,
    ns_coefficients: Sequence[Any] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    **kwargs: Any,
) -> muon.Muon:
    """PyTorch's takes only matrices, and iterates in bfloat16. Here the rest, and embeddings, go to AdamW."""
    if eps != orthogonal.SMALLEST_NORM:
        raise ValueError(f"Argument `eps` is supported only at {orthogonal.SMALLEST_NORM}. Received: eps={eps}")
    Choice(None, "original", "match_rms_adamw").check(adjust_lr_fn, "adjust_lr_fn")
    scale_mode = "rms" if adjust_lr_fn == "match_rms_adamw" else "aspect"
    arguments = _spread("ns_coefficients", ns_coefficients, "muon_a", "muon_b", "muon_c") | _decay(weight_decay, True)
    iteration = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "scale_mode": scale_mode}
    return _build(muon.Muon, kwargs, lr, **iteration, **arguments)


@without_params
def LBFGS(
    lr: Any = 1,
    max_iter: int = 20,
    max_eval: int | None = None,
    tolerance_grad: float = 1e-7,
    tolerance_change: float = 1e-9,
    history_size: int = 100,
    line_search_fn: str | None = None,
    **kwargs: Any,
) -> lbfgs.LBFGS:
    """`step(closure)` is `minimize(loss_fn, variables)`."""
    return build(
        lbfgs.LBFGS,
        kwargs,
        learning_rate=Their("lr", lr),
        max_iterations=Their("max_iter", max_iter),
        max_evaluations=Their("max_eval", max_eval),
        gradient_tolerance=Their("tolerance_grad", tolerance_grad),
        change_tolerance=Their("tolerance_change", tolerance_change),
        history_size=history_size,
        line_search=Their("line_search_fn", line_search_fn),
    )
