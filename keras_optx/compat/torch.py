"""`torch.optim`, without `params`.

`weight_decay` is coupled, except in `AdamW`. `foreach`, `fused` and `capturable` are accepted and ignored.
"""

from collections.abc import Sequence
from typing import Any

import keras

from keras_optx.compat.translate import AnyOptimizer, Their, build
from keras_optx.optimizers import adadelta, adagrad, adam, rmsprop, sgd
from keras_optx.settings.hyperparameters import Flag, Number

_IGNORED = ("foreach", "fused", "capturable")


def _build(cls: type[AnyOptimizer], given: dict[str, Any], lr: Any, **arguments: Any) -> AnyOptimizer:
    given = {name: value for name, value in given.items() if name not in _IGNORED}
    if given.pop("differentiable", False):
        raise ValueError("Argument `differentiable` must be False: no gradient flows through a step.")
    if Flag().check(given.pop("maximize", False), "maximize"):
        arguments["gradient_scale"] = Their("maximize", -1.0)
    return build(cls, given, learning_rate=Their("lr", lr), **arguments)


def moments(betas: Sequence[Any], eps: Any) -> dict[str, Their]:
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise ValueError(f"Argument `betas` must be a pair. Received: betas={betas!r}")
    return {"beta_1": Their("betas[0]", betas[0]), "beta_2": Their("betas[1]", betas[1]), "epsilon": Their("eps", eps)}


def SGD(
    lr: Any = 1e-3,
    momentum: Any = 0,
    dampening: float = 0,
    weight_decay: Any = 0,
    nesterov: bool = False,
    **kwargs: Any,
) -> sgd.SGD:
    if dampening != 0:
        raise ValueError(f"Argument `dampening` is supported only at 0. Received: dampening={dampening}")
    if nesterov and momentum == 0:
        raise ValueError("Argument `nesterov` needs a `momentum`, as in PyTorch.")
    l2 = Their("weight_decay", weight_decay)
    return _build(sgd.SGD, kwargs, lr, momentum=momentum, nesterov=nesterov, momentum_mode="gradient", l2=l2)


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
    cls, decay = (adam.AdamW, "weight_decay") if decoupled_weight_decay else (adam.Adam, "l2")
    arguments = {**moments(betas, eps), decay: Their("weight_decay", weight_decay)}
    return _build(cls, kwargs, lr, amsgrad=amsgrad, epsilon_mode="corrected", **arguments)


def AdamW(
    lr: Any = 1e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 1e-2,
    amsgrad: bool = False,
    **kwargs: Any,
) -> adam.Adam:
    return Adam(lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **kwargs)


def SparseAdam(
    lr: Any = 1e-3, betas: Sequence[Any] = (0.9, 0.999), eps: Any = 1e-8, maximize: bool = False, **kwargs: Any
) -> adam.LazyAdam:
    return _build(adam.LazyAdam, {"maximize": maximize, **kwargs}, lr, **moments(betas, eps))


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


def Adadelta(lr: Any = 1.0, rho: Any = 0.9, eps: Any = 1e-6, weight_decay: Any = 0, **kwargs: Any) -> adadelta.Adadelta:
    l2 = Their("weight_decay", weight_decay)
    return _build(adadelta.Adadelta, kwargs, lr, rho=rho, epsilon=Their("eps", eps), l2=l2)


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
