"""The arguments and configs that TensorFlow Addons's optimizers have from Keras 2's base class."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import keras

from keras_optx import guards
from keras_optx.functions import catalogue
from keras_optx.interface.types import Function
from keras_optx.settings.hyperparameters import Number

Slowing = keras.optimizers.schedules.InverseTimeDecay

_OLD_NAMES = {"lr": "learning_rate", "weight_decay_rate": "weight_decay"}
_EPSILON = 1e-7  # What Keras 2 takes in place of 0 or `None`.


def addons_factory(factory: Function) -> Function:
    """Has the factory take those arguments, and stand for its class in a config."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        others = given.pop("kwargs", {})
        return factory(**_translated(given | others, keeps_epsilon=factory.__name__ == "Yogi"))

    keras.saving.get_custom_objects().setdefault(f"Addons>{factory.__name__}", _stand_in(make))
    return cast(Function, make)


def _stand_in(make: Callable[..., Any]) -> type:
    class Addons:
        @staticmethod
        def from_config(config: Mapping[str, Any]) -> Any:
            return make(**config)

    return Addons


def from_identifier(identifier: Any) -> Any:
    """As `keras_optx.get`, but a config may also be that of one of Keras 2's own optimizers."""
    name = (
        identifier.get("registered_name") or identifier.get("class_name") if isinstance(identifier, Mapping) else None
    )
    if isinstance(name, str) and name.lower() in catalogue.BY_NAME and "decay" in identifier.get("config", {}):
        return catalogue.create(name, **_translated(identifier["config"]))
    return catalogue.get(identifier)


def _translated(given: Mapping[str, Any], keeps_epsilon: bool = False) -> dict[str, Any]:
    arguments = dict(given)
    arguments |= {new: arguments.pop(old) for old, new in _OLD_NAMES.items() if old in arguments}
    for name in ("learning_rate", "weight_decay"):
        if isinstance(saved := arguments.get(name), Mapping):
            config = {key: value for key, value in saved.get("config", {}).items() if (key, value) != ("name", None)}
            arguments[name] = keras.optimizers.schedules.deserialize({**saved, "config": config})
    if arguments.get("epsilon", _EPSILON) in (0, None) and not keeps_epsilon:
        arguments["epsilon"] = _EPSILON
    if arguments.get("grad_averaging") in (0, 1):  # It is saved as a float.
        arguments["grad_averaging"] = bool(arguments["grad_averaging"])
    if decay := Number(fixed=True).check(arguments.pop("decay", 0), "decay"):
        # As a multiplier, so that the rate itself can still be set or scheduled.
        first = Number(fixed=True).check(arguments.get("lr_multiplier", 1), "lr_multiplier")
        arguments["lr_multiplier"] = Slowing(first, 1, decay)
    for name, scope in (("clipnorm", "variable"), ("global_clipnorm", "global")):
        if arguments.get("clipvalue") is not None and arguments.get(name):  # Keras 3 takes only one clip.
            arguments["guards"] = [guards.ClipNorm(arguments.pop(name), scope=scope), *arguments.get("guards", ())]
    for name in ("gradient_aggregator", "gradient_transformers"):
        if arguments.pop(name, None):
            raise ValueError(
                f"Argument `{name}` is not supported. Change the gradients before `apply`, or write a "
                "`keras_optx.guards.Guard`."
            )
    return arguments
