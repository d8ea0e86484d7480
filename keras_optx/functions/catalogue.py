"""Creates our optimizers by name, or from their twins: Keras's own classes of the same name."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from keras_optx import optimizers
from keras_optx.base.loss_scale import LossScaleOptimizer
from keras_optx.base.optimizer import Optimizer, parts_of
from keras_optx.engine.roster import Exclusions
from keras_optx.interface import backend, keras_internals
from keras_optx.saving import stock
from keras_optx.saving.matching import Loading
from keras_optx.settings.selection import Selection
from keras_optx.state import blocks

BY_NAME: dict[str, type[Optimizer]] = {name.lower(): getattr(optimizers, name) for name in optimizers.__all__}


def look_up(name: str, names: Iterable[str]) -> str:
    """The one of `names` that `name` means, whatever its case."""
    if not isinstance(name, str):
        raise TypeError(f"Argument `name` must be a string. Received: name={name!r}")
    names = sorted(names)
    if name.lower() not in names:
        nearest = "".join(f" Did you mean '{n}'?" for n in difflib.get_close_matches(name.lower(), names, n=1))
        raise ValueError(f"There is no optimizer named '{name}'.{nearest} The names are: {', '.join(names)}.")
    return name.lower()


def create(name: str, /, *args: Any, **kwargs: Any) -> Optimizer:
    """The optimizer of that name, in any case, made with the given arguments."""
    return BY_NAME[look_up(name, BY_NAME)](*args, **kwargs)


def get(identifier: Any) -> Any:
    """As `keras.optimizers.get`, but what comes back is ours: from a name, a config or an optimizer of Keras's."""
    if isinstance(identifier, str):
        return create(identifier)
    found = keras.optimizers.get(identifier)
    return from_keras(found) if type(found) is keras.optimizers.LossScaleOptimizer or _is_stock(found) else found


def deserialize(config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
    """As `keras.optimizers.deserialize`, with one of Keras's own optimizers turned into our twin."""
    return get(keras.optimizers.deserialize(config, custom_objects))


def _is_stock(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("keras.") and type(optimizer).__name__.lower() in BY_NAME


def has_twin(cls: type) -> bool:
    """Whether `cls` is one of our classes, and this Keras has one of the same name and formulas."""
    twin = getattr(keras.optimizers, cls.__name__, None)
    if twin is None or cls not in BY_NAME.values():
        return False
    return cls is not optimizers.Muon or "rms_rate" in inspect.signature(twin.__init__).parameters


def unbuilt_twin(optimizer: keras.optimizers.Optimizer) -> Optimizer:
    """Our optimizer of the same name as one of Keras's, with its arguments."""
    return BY_NAME[type(optimizer).__name__.lower()](**keras_internals.stock_arguments(optimizer))


def from_keras(optimizer: keras.optimizers.Optimizer) -> Any:
    """Our version of one of Keras's optimizers, with its arguments, its exclusions and a copy of its state."""
    if isinstance(optimizer, Optimizer | LossScaleOptimizer):
        return optimizer
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        return _from_loss_scaling(optimizer)
    if not _is_stock(optimizer):
        twins = [cls.__name__ for cls in BY_NAME.values() if has_twin(cls)]
        raise ValueError(f"Argument `optimizer` must be Keras's own {', '.join(twins)}. Received: {optimizer!r}")
    if not has_twin(BY_NAME[(name := type(optimizer).__name__).lower()]):
        raise ValueError(f"This Keras's `{name}` computes something else than ours, which is that of later releases.")
    ours = unbuilt_twin(optimizer)
    keys, names = keras_internals.stock_exclusions(optimizer)
    engine, _, io = parts_of(ours)
    if keys or names:
        listed = Selection(lambda variable: keras_internals.stock_key(optimizer, variable) in keys, "`var_list`")
        engine.roster.exclusions = Exclusions(listed, names)
    if optimizer.built:
        ours.build(keras_internals.stock_variables(optimizer))
    io.restore(stock.state_of(engine, io, optimizer), Loading())
    if not engine.store.entries and int(backend.to_numpy(engine.iterations)):
        warnings.warn(
            "The optimizer has taken steps but has no state for its variables, so that starts afresh. Keras loses it "
            "when it loads an `.h5` model; a `.keras` file keeps it.",
            stacklevel=2,
        )
    return ours


def _from_loss_scaling(wrapper: keras.optimizers.LossScaleOptimizer) -> LossScaleOptimizer:
    inner = from_keras(wrapper.inner_optimizer)
    ours = LossScaleOptimizer(inner, wrapper.initial_scale, wrapper.dynamic_growth_steps, wrapper.name)
    if wrapper.built:
        copy_loss_scale(wrapper, ours)
    return ours


def copy_loss_scale(source: keras.optimizers.LossScaleOptimizer, target: keras.optimizers.LossScaleOptimizer) -> None:
    for name in ("dynamic_scale", "step_counter"):
        blocks.assign(getattr(target, name), getattr(source, name))
