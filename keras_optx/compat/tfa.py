"""The optimizers of TensorFlow Addons 0.23, which does not run on Keras 3."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_optx.base.optimizer import parts_of
from keras_optx.compat.keras_2 import Slowing, addons_factory, from_identifier
from keras_optx.compat.translate import AnyOptimizer, Their, build
from keras_optx.engine.roster import Exclusions
from keras_optx.interface import backend
from keras_optx.optimizers import adam, layerwise, lookahead, novograd, radam, sgd, yogi
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Number, Patterns, check_integer
from keras_optx.settings.selection import Selection

Names = Sequence[str] | None


@addons_factory
def LazyAdam(
    learning_rate: Any = 0.001,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-7,
    amsgrad: bool = False,
    name: str | None = None,
    **kwargs: Any,
) -> adam.LazyAdam:
    return adam.LazyAdam(learning_rate, beta_1, beta_2, epsilon, amsgrad, name=name, **kwargs)


@addons_factory
def SGDW(
    weight_decay: Any,
    learning_rate: Any = 0.001,
    momentum: Any = 0.0,
    nesterov: bool = False,
    name: str | None = None,
    *,
    exclude_from_weight_decay: Names = None,
    **kwargs: Any,
) -> sgd.SGD:
    kwargs = {"weight_decay": weight_decay, "weight_decay_mode": "absolute", **kwargs}
    return _excluding(sgd.SGD(learning_rate, momentum, nesterov, name=name, **kwargs), exclude_from_weight_decay)


@addons_factory
def AdamW(
    weight_decay: Any,
    learning_rate: Any = 0.001,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-7,
    amsgrad: bool = False,
    name: str | None = None,
    *,
    exclude_from_weight_decay: Names = None,
    **kwargs: Any,
) -> adam.AdamW:
    kwargs = {"weight_decay_mode": "absolute", **kwargs}
    optimizer = adam.AdamW(learning_rate, weight_decay, beta_1, beta_2, epsilon, amsgrad, name=name, **kwargs)
    return _excluding(optimizer, exclude_from_weight_decay)


@addons_factory
def RectifiedAdam(
    learning_rate: Any = 0.001,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-7,
    weight_decay: Any = 0.0,
    amsgrad: bool = False,
    sma_threshold: Any = 5.0,
    total_steps: int = 0,
    warmup_proportion: float = 0.1,
    min_lr: float = 0.0,
    name: str | None = None,
    **kwargs: Any,
) -> radam.RAdam:
    rate = _rate(learning_rate, total_steps, warmup_proportion, min_lr, kwargs)
    return radam.RAdam(
        rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, sma_threshold=sma_threshold, name=name, **kwargs
    )


@addons_factory
def AdaBelief(
    learning_rate: Any = 0.001,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-14,
    weight_decay: Any = 0.0,
    amsgrad: bool = False,
    rectify: bool = True,
    sma_threshold: Any = 5.0,
    total_steps: int = 0,
    warmup_proportion: float = 0.1,
    min_lr: float = 0.0,
    name: str | None = None,
    **kwargs: Any,
) -> radam.AdaBelief:
    rate = _rate(learning_rate, total_steps, warmup_proportion, min_lr, kwargs)
    kwargs.update(rectify=rectify, sma_threshold=sma_threshold)
    return radam.AdaBelief(rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, name=name, **kwargs)


@addons_factory
def Yogi(
    learning_rate: Any = 0.01,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-3,
    l1_regularization_strength: Any = 0.0,
    l2_regularization_strength: Any = 0.0,
    initial_accumulator_value: float = 1e-6,
    activation: str = "sign",
    name: str | None = None,
    **kwargs: Any,
) -> yogi.Yogi:
    return build(
        yogi.Yogi,
        kwargs,
        learning_rate=learning_rate,
        beta_1=Their("beta1", beta1),
        beta_2=Their("beta2", beta2),
        epsilon=epsilon,
        l1_regularization_strength=l1_regularization_strength,
        l2_regularization_strength=l2_regularization_strength,
        initial_accumulator_value=initial_accumulator_value,
        activation=activation,
        name=name,
    )


@addons_factory
def LAMB(
    learning_rate: Any = 0.001,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-6,
    weight_decay: Any = 0.0,
    exclude_from_weight_decay: Names = None,
    exclude_from_layer_adaptation: Names = None,
    name: str | None = None,
    **kwargs: Any,
) -> layerwise.Lamb:
    unadapted = exclude_from_layer_adaptation or exclude_from_weight_decay
    kwargs = {"weight_decay_mode": "rule", "exclude_from_layer_adaptation": unadapted, **kwargs}
    optimizer = layerwise.Lamb(learning_rate, beta_1, beta_2, epsilon, weight_decay, name=name, **kwargs)
    return _excluding(optimizer, exclude_from_weight_decay)


@addons_factory
def NovoGrad(
    learning_rate: Any = 0.001,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-7,
    weight_decay: Any = 0.0,
    grad_averaging: bool = False,
    amsgrad: bool = False,
    name: str | None = None,
    **kwargs: Any,
) -> novograd.NovoGrad:
    kwargs = {"momentum_mode": "step", "grad_averaging": grad_averaging, "amsgrad": amsgrad, **kwargs}
    return novograd.NovoGrad(learning_rate, beta_1, beta_2, epsilon, weight_decay, name=name, **kwargs)


@addons_factory
def Lookahead(
    optimizer: Any, sync_period: int = 6, slow_step_size: Any = 0.5, name: str | None = None, **kwargs: Any
) -> lookahead.Lookahead:
    """`optimizer` may also be one of Keras's, a name or a config."""
    kwargs.update(sync_period=sync_period, slow_step_size=slow_step_size)
    return lookahead.Lookahead(from_identifier(optimizer), name=name, **kwargs)


def _excluding(optimizer: AnyOptimizer, names: Names) -> AnyOptimizer:
    """The names that Addons searched held the layer's, as paths do now."""
    if patterns := Patterns().check(names, "exclude_from_weight_decay"):
        selection = Selection("|".join(f"(?:{pattern})" for pattern in patterns), "`exclude_from_weight_decay`")
        parts_of(optimizer).engine.roster.exclusions = Exclusions(selection)
    return optimizer


def _rate(learning_rate: Any, total_steps: int, warmup_proportion: float, min_lr: float, kwargs: dict[str, Any]) -> Any:
    if check_integer(total_steps, "total_steps", 0) == 0:
        return learning_rate
    slowing = kwargs.pop("lr_multiplier", 1.0) if isinstance(kwargs.get("lr_multiplier"), Slowing) else 1.0
    return RiseAndFall(learning_rate, total_steps, warmup_proportion, min_lr, slowing)


@keras.saving.register_keras_serializable("keras_optx")
class RiseAndFall(keras.optimizers.schedules.LearningRateSchedule):
    """Rises linearly to `learning_rate`, itself perhaps a schedule, and falls to `min_lr` at `total_steps`.

    `factor`, a number or a schedule, multiplies `learning_rate` but not `min_lr`.
    """

    factor: Any = 1.0  # For pickles that lack it.

    def __init__(
        self, learning_rate: Any, total_steps: int, warmup_proportion: float, min_lr: float, factor: Any = 1.0
    ) -> None:
        self.factor = Number().check(hyperparameters.deserialize(factor), "factor")
        self.learning_rate = Number().check(hyperparameters.deserialize(learning_rate), "learning_rate")
        self.total_steps = check_integer(total_steps, "total_steps", 1)
        self.warmup_proportion = Number("[0, 1]", fixed=True).check(warmup_proportion, "warmup_proportion")
        self.min_lr = Number(fixed=True).check(min_lr, "min_lr")

    def __call__(self, step: Any) -> Any:
        peak = hyperparameters.evaluate(self.learning_rate, step) * hyperparameters.evaluate(self.factor, step)
        t = hyperparameters.evaluate(step, None) + 1
        rise = self.total_steps * self.warmup_proportion
        where, fallen = backend.functions["where"], (t - rise) / max(self.total_steps - rise, 1)
        after = where(fallen < 1, peak + (self.min_lr - peak) * fallen, peak * 0 + self.min_lr)
        return where(t <= rise, peak * t / max(rise, 1), after)

    def get_config(self) -> dict[str, Any]:
        return {name: hyperparameters.serialize(value) for name, value in vars(self).items()}
