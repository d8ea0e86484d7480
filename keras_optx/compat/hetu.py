"""Hetu's optimizers. All but `Momentum` are lazy on sparse gradients."""

from typing import Any

from keras_optx.compat.translate import Their, build
from keras_optx.optimizers import adagrad, adam, sgd


def SGD(learning_rate: Any = 0.01, l2reg: Any = 0, **kwargs: Any) -> sgd.SGD:
    return build(sgd.SGD, kwargs, learning_rate=learning_rate, l2=Their("l2reg", l2reg), lazy=True)


def Momentum(
    learning_rate: Any = 0.01, momentum: Any = 0.9, nesterov: bool = False, l2reg: Any = 0, **kwargs: Any
) -> sgd.SGD:
    return build(
        sgd.SGD, kwargs, learning_rate=learning_rate, momentum=momentum, nesterov=nesterov, l2=Their("l2reg", l2reg)
    )


def AdaGrad(
    learning_rate: Any = 0.01, initial_accumulator_value: float = 0.0, eps: Any = 1e-7, l2reg: Any = 0, **kwargs: Any
) -> adagrad.Adagrad:
    return build(
        adagrad.Adagrad,
        kwargs,
        learning_rate=learning_rate,
        initial_accumulator_value=initial_accumulator_value,
        epsilon=Their("eps", eps),
        epsilon_mode="outside",
        l2=Their("l2reg", l2reg),
        lazy=True,
    )


def Adam(
    learning_rate: Any = 0.01, beta1: Any = 0.9, beta2: Any = 0.999, epsilon: Any = 1e-7, l2reg: Any = 0, **kwargs: Any
) -> adam.Adam:
    return build(
        adam.Adam,
        kwargs,
        learning_rate=learning_rate,
        beta_1=Their("beta1", beta1),
        beta_2=Their("beta2", beta2),
        epsilon=epsilon,
        epsilon_mode="corrected",
        l2=Their("l2reg", l2reg),
        lazy=True,
    )
