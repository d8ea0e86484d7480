"""MXNet's optimizers, as its R package runs them."""

from collections.abc import Callable
from typing import Any

from keras_optx.base.optimizer import Optimizer
from keras_optx.compat.translate import Their, build
from keras_optx.functions import catalogue
from keras_optx.optimizers.adadelta import Adadelta
from keras_optx.optimizers.adagrad import Adagrad
from keras_optx.optimizers.adam import Adam
from keras_optx.optimizers.rmsprop import RMSprop
from keras_optx.optimizers.sgd import SGD
from keras_optx.settings import hyperparameters


def create(name: str, **kwargs: Any) -> Optimizer:
    """Makes `"sgd"`, `"rmsprop"`, `"adam"`, `"adagrad"` or `"adadelta"`.

    All take `wd`, `rescale_grad` and `clip_gradient`, which a negative number turns off. All but adadelta
    take `lr_scheduler`, a Keras schedule that stands in for `learning_rate`.
    """
    return _FACTORIES[catalogue.look_up(name, _FACTORIES)](**kwargs)


def _build(cls: type[Optimizer], given: dict[str, Any], decay: str, **arguments: Any) -> Optimizer:
    clip = given.pop("clip_gradient", -1)
    limit = hyperparameters.as_float(clip)
    if limit == 0:
        raise ValueError("Argument `clip_gradient` must be positive, or negative for no clip. Received: 0")
    if cls is not Adadelta and (scheduler := given.pop("lr_scheduler", None)) is not None:
        if not isinstance(scheduler, hyperparameters.Schedule):
            raise ValueError(f"Argument `lr_scheduler` must be a Keras schedule. Received: {scheduler!r}")
        arguments["learning_rate"] = scheduler
    if limit is None or not limit < 0:
        arguments["clipvalue"] = Their("clip_gradient", clip)
    arguments[decay] = Their("wd", given.pop("wd", 0))
    arguments["gradient_scale"] = Their("rescale_grad", given.pop("rescale_grad", 1))
    return build(cls, given, **arguments)


def _sgd(learning_rate: Any = 0.01, momentum: Any = 0, **kwargs: Any) -> Optimizer:
    return _build(SGD, kwargs, "l2", learning_rate=learning_rate, momentum=momentum)


def _rmsprop(
    learning_rate: Any = 0.002,
    centered: bool = True,
    gamma1: Any = 0.95,
    gamma2: Any = 0.9,
    epsilon: Any = 1e-4,
    **kwargs: Any,
) -> Optimizer:
    averages = {"rho": Their("gamma1", gamma1), "momentum": Their("gamma2", gamma2 if centered else 0)}
    return _build(RMSprop, kwargs, "l2", learning_rate=learning_rate, centered=centered, epsilon=epsilon, **averages)


def _adam(
    learning_rate: Any = 0.001, beta1: Any = 0.9, beta2: Any = 0.999, epsilon: Any = 1e-8, **kwargs: Any
) -> Optimizer:
    betas = {"beta_1": Their("beta1", beta1), "beta_2": Their("beta2", beta2)}
    return _build(Adam, kwargs, "l2", learning_rate=learning_rate, epsilon=epsilon, bias_correction=False, **betas)


def _adagrad(learning_rate: Any = 0.05, epsilon: Any = 1e-8, **kwargs: Any) -> Optimizer:
    return _build(
        Adagrad, kwargs, "weight_decay", learning_rate=learning_rate, epsilon=epsilon, initial_accumulator_value=0
    )


def _adadelta(rho: Any = 0.9, epsilon: Any = 1e-5, **kwargs: Any) -> Optimizer:
    return _build(Adadelta, kwargs, "weight_decay", learning_rate=1, rho=rho, epsilon=epsilon)


_FACTORIES: dict[str, Callable[..., Optimizer]] = {
    "sgd": _sgd,
    "rmsprop": _rmsprop,
    "adam": _adam,
    "adagrad": _adagrad,
    "adadelta": _adadelta,
}
