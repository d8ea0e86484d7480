"""Chainer's Adam family. `eta` multiplies the whole update, and the decay does not follow `alpha`."""

from typing import Any

from keras_optx.compat.translate import Their, build
from keras_optx.optimizers import adabound as bound_family
from keras_optx.optimizers import adam as adam_family


def Adam(
    alpha: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    eta: Any = 1.0,
    weight_decay_rate: Any = 0,
    amsgrad: bool = False,
    adabound: bool = False,
    final_lr: Any = 0.1,
    gamma: Any = 1e-3,
    **kwargs: Any,
) -> adam_family.Adam:
    bounds = {"final_learning_rate": Their("final_lr", final_lr), "gamma": gamma} if adabound else {}
    plain, ams = (bound_family.AdaBound, bound_family.AMSBound) if adabound else (adam_family.Adam, adam_family.AMSGrad)
    return build(
        ams if amsgrad else plain,
        kwargs,
        learning_rate=Their("alpha", alpha),
        beta_1=Their("beta1", beta1),
        beta_2=Their("beta2", beta2),
        epsilon=Their("eps", eps),
        update_scale=Their("eta", eta),
        weight_decay=Their("weight_decay_rate", weight_decay_rate),
        weight_decay_mode="absolute",
        **bounds,
    )


def AdamW(
    alpha: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    eta: Any = 1.0,
    weight_decay_rate: Any = 0,
    **kwargs: Any,
) -> adam_family.Adam:
    return Adam(alpha, beta1, beta2, eps, eta, weight_decay_rate, **kwargs)


def AMSGrad(
    alpha: Any = 0.001, beta1: Any = 0.9, beta2: Any = 0.999, eps: Any = 1e-8, eta: Any = 1.0, **kwargs: Any
) -> adam_family.Adam:
    return Adam(alpha, beta1, beta2, eps, eta, amsgrad=True, **kwargs)


def AdaBound(
    alpha: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    final_lr: Any = 0.1,
    gamma: Any = 1e-3,
    eps: Any = 1e-8,
    eta: Any = 1.0,
    **kwargs: Any,
) -> adam_family.Adam:
    return Adam(alpha, beta1, beta2, eps, eta, adabound=True, final_lr=final_lr, gamma=gamma, **kwargs)


def AMSBound(
    alpha: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    final_lr: Any = 0.1,
    gamma: Any = 1e-3,
    eps: Any = 1e-8,
    eta: Any = 1.0,
    **kwargs: Any,
) -> adam_family.Adam:
    return AdaBound(alpha, beta1, beta2, final_lr, gamma, eps, eta, amsgrad=True, **kwargs)
