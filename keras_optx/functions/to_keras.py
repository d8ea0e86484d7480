"""`to_keras`: Keras's own optimizers in the place of ours, for a model that leaves this package behind."""

import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras.optimizers import Optimizer as Stock

from keras_optx import optimizers
from keras_optx.base.optimizer import Optimizer, parts_of
from keras_optx.engine import Engine, reports
from keras_optx.functions import catalogue
from keras_optx.interface import Remote, Variable, backend, keras_internals
from keras_optx.optimizers.lbfgs import LBFGS
from keras_optx.recommendation.optimizer import Recommended
from keras_optx.saving import stock
from keras_optx.settings import DEFAULT, Settings, given, hyperparameters
from keras_optx.settings.hyperparameters import Number, is_dynamic
from keras_optx.settings.selection import path_of

# These options decide how a step runs or what it reports, so state can be handed over without them.
_OF_RUNNING = {
    *("slot_dtype", "seed", "shard_state", "broadcast_every", "release_gradients"),
    *("track_grad_norm", "track_variables"),
}
# The learning rate of these classes multiplies something that they measure, and is far too high for any other.
_WITH_RELATIVE_RATE = (optimizers.Prodigy, optimizers.LARS, Recommended)


def to_keras(model: Any) -> Any:
    """Gives a model, and every model inside it, Keras's own optimizers in the place of ours, and returns the model.

    A file that is saved afterwards loads where keras-optx is not installed. If Keras has an optimizer's class and all
    the options in use, the state goes along. Otherwise the nearest class starts afresh, and a warning says what was
    left behind. The weights stay as they are.

    Args:
        model: A Keras model. Or an optimizer, which stays as it is, and whose counterpart in Keras is returned.
    """
    if isinstance(model, Stock):
        return _Counterparts(None).counterpart(model)
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Argument `model` must be a Keras model or an optimizer. Received: model={model!r}")
    handover, held = _Counterparts(model), keras_internals.optimizers_in(model)
    keras_internals.attach_state(model)
    with keras_internals.strategy_scope(model):
        for optimizer in held:
            handover.counterpart(optimizer)
    keras_internals.replace_optimizers(model, handover.made)
    return model


class _Counterparts:
    """Makes one counterpart of each optimizer, however many models and wrappers share it."""

    def __init__(self, model: keras.Layer | None) -> None:
        self._model = model
        self.made: dict[int, Stock] = {}  # By the id of the original.

    def counterpart(self, optimizer: Stock) -> Stock:
        """Keras's version of `optimizer`, which is the optimizer itself if it holds nothing of ours."""
        new = self.made.get(id(optimizer)) or self._make(optimizer)
        if new is not optimizer:
            self.made[id(optimizer)] = new
        return new

    def _make(self, optimizer: Stock) -> Stock:
        if isinstance(optimizer, Optimizer):
            with keras_internals.strategy_scope(parts_of(optimizer).engine.link.model):
                return _of_ours(optimizer)
        if isinstance(optimizer, LBFGS):
            return _of_lbfgs(optimizer)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return self._of_loss_scaling(optimizer)
        return self._of_several(optimizer) if hasattr(optimizer, "optimizers") else optimizer

    def _of_loss_scaling(self, wrapper: keras.optimizers.LossScaleOptimizer) -> Stock:
        if (inner := self.counterpart(wrapper.inner_optimizer)) is wrapper.inner_optimizer:
            return wrapper
        new = keras.optimizers.LossScaleOptimizer(
            inner, wrapper.initial_scale, wrapper.dynamic_growth_steps, name=wrapper.name
        )
        if inner.built:
            new.build(keras_internals.stock_variables(inner))
            catalogue.copy_loss_scale(wrapper, new)
        return new

    def _of_several(self, multi: Stock) -> Stock:
        variables = keras_internals.stock_variables(multi) or (self._model.trainable_variables if self._model else [])
        default, by_pattern = _choices_of(multi, variables)
        if all(self.counterpart(inner) is inner for inner in (default, *by_pattern.values()) if inner):
            return multi
        by_pattern = {pattern: self.counterpart(inner) for pattern, inner in by_pattern.items()}
        choices = keras.optimizers.OptimizerMap(self.counterpart(default), by_pattern)
        new = keras.optimizers.MultiOptimizer(choices, multi.loss_scale_factor, multi.name)
        if multi.built:
            new.build(variables)
            new.iterations.assign(multi.iterations)
        return new


def _choices_of(multi: Stock, variables: Sequence[Variable]) -> tuple[Any, dict[str, Stock]]:
    """A `MultiOptimizer`'s default and patterns. A function would go on choosing ours, so it becomes patterns."""
    choose = keras_internals.chooser_of(multi)
    if isinstance(choose, keras.optimizers.OptimizerMap):
        return choose.default_optimizer, dict(choose)
    by_path = {re.escape(path_of(variable)): choose(variable) for variable in variables}
    return next(iter(by_path.values()), None), by_path


def _of_lbfgs(optimizer: LBFGS) -> Stock:
    twin = keras.optimizers.Adam()
    _warn(optimizer, twin, ["the class `LBFGS`"])
    if optimizer.built:
        twin.build(keras_internals.stock_variables(optimizer))
    return twin


def _of_ours(optimizer: Optimizer) -> Stock:
    engine, _, io = parts_of(optimizer)
    twin = _nearest(optimizer)
    if left := _lacking_class(optimizer) + _lacking_options(engine, twin):
        _warn(optimizer, twin, left)
    has_state = not left and reports.batches_seen(engine) > 0
    if has_state:
        io.meet_variables()
    engine.follow_model()
    _copy_exclusions(engine, twin)
    if variables := engine.listed_variables() or [entry.variable for entry in engine.store.entries.values()]:
        twin.build(variables)
    if has_state:
        stock.hand_over(engine, twin)
    return twin


def _base_with_twin(optimizer: Any) -> Any:
    """The first of the optimizer's classes that Keras has too, or `None`."""
    if isinstance(optimizer, Recommended):  # Keras's `Muon` would take Muon's rate for every variable.
        return None
    return next((base for base in type(optimizer).__mro__ if catalogue.has_twin(base)), None)


def _shared_settings(engine: Engine) -> set[str]:
    """The settings that mean the same in Keras's nearest class. Another rule may mean something else by `beta_1`."""
    return set(hyperparameters.declared_settings(_base_with_twin(engine.pipeline.owners[0]) or Optimizer))


def _lacking_class(optimizer: Optimizer) -> list[str]:
    """Names the optimizer's class, unless Keras has its rule, as it has for `AMSGrad`."""
    cls, base = type(optimizer), _base_with_twin(optimizer)
    has_rule_of_twin = base is not None and cls in catalogue.BY_NAME.values() and cls.rule is base.rule
    return [] if has_rule_of_twin else [f"the class `{cls.__name__}`"]


def _nearest(optimizer: Optimizer) -> Stock:
    """A new optimizer of Keras's nearest class, with the arguments that it shares with ours."""
    engine = parts_of(optimizer).engine
    core = engine.pipeline.owners[0]  # Within any wrappers.
    if base := _base_with_twin(core):
        cls = getattr(keras.optimizers, base.__name__)
    elif isinstance(core, optimizers.LARS):
        cls = keras.optimizers.SGD
    else:
        cls = keras.optimizers.AdamW if engine.settings["weight_decay"] else keras.optimizers.Adam
    theirs = inspect.signature(cls.__init__).parameters
    arguments = {name: _argument(engine, name, theirs[name].default) for name in _shared_settings(engine) & {*theirs}}
    if isinstance(core, Recommended):  # Its average has a momentum that Keras cannot follow.
        arguments = {name: value for name, value in arguments.items() if "ema" not in name.split("_")}
    if base is optimizers.Muon and engine.settings["scale_mode"] == "aspect":
        arguments["rms_rate"] = None  # The rate of that mode is for steps that are not scaled up.
    rate = {} if isinstance(core, _WITH_RELATIVE_RATE) else _rate_argument(engine)
    try:
        return cls(**rate, **arguments, name=optimizer.name if cls.__name__ == type(optimizer).__name__ else None)
    except ValueError:  # Keras accepts a narrower range of some arguments.
        return cls(**rate)


def _argument(engine: Engine, name: str, keras_default: Any) -> Any:
    value, spec = engine.settings[name], engine.settings.specs[name]
    if is_dynamic(value):
        return float(hyperparameters.evaluate(value, engine.iterations))
    if isinstance(spec, Number) and spec.is_off(value):  # Each of Keras's classes has its own way to say so.
        return spec.off if name in ("weight_decay", "momentum") and keras_default is not None else None
    return list(value) if isinstance(value, tuple) else value


def _rate_argument(engine: Engine) -> dict[str, Any]:
    """The rate for Keras. A schedule that Keras lacks gives its present value, or no argument if that is 0."""
    if is_dynamic(rate := engine.settings["learning_rate"]) and _is_rate_portable(engine):
        return {"learning_rate": rate}
    now = reports.effective_rates(engine)[DEFAULT]
    return {"learning_rate": now} if now or not is_dynamic(rate) else {}


def _is_rate_portable(engine: Engine) -> bool:
    """Whether Keras can take the learning rate as it is, and save it without naming anything of ours."""
    rate = engine.settings["learning_rate"]
    if engine.settings.rate_scale != 1 or backend.is_variable(rate):
        return False
    is_ours = any(base.__module__.startswith("keras_optx.") for base in type(rate).__mro__)
    return not is_ours and "keras_optx" not in str(given.described(rate))


def _lacking_options(engine: Engine, twin: Stock) -> list[str]:
    """The options in use that would not come back from `from_keras(twin)`."""
    ours, theirs = engine.settings, parts_of(catalogue.unbuilt_twin(twin)).engine.settings
    names = sorted(_shared_settings(engine) - _OF_RUNNING)
    left = [f"`{name}`" for name in names if _in_effect(ours, name) != _in_effect(theirs, name)]
    left += [f"`{name}`" for name, used in (("groups", engine.groups), ("guards", engine.guards)) if used]
    if not _is_rate_portable(engine):
        left.append("the schedule of `learning_rate`")
    if any(entry.is_complex or isinstance(entry.variable, Remote) for entry in engine.store.entries.values()):
        left.append("our way to train complex variables or tables on servers")
    return left


def _in_effect(settings: Settings, name: str) -> Any:
    spec, value = settings.specs[name], settings[name]
    if is_dynamic(value):
        return given.DYNAMIC
    return spec.in_effect(value) if isinstance(spec, Number) else value


def _copy_exclusions(engine: Engine, twin: Stock) -> None:
    exclusions, model = engine.roster.exclusions, engine.link.model
    if not exclusions.is_empty:
        entries = engine.store.entries.values()
        unmet = [*exclusions.selection.members(), *(model.weights if model else ())]
        candidates = engine.roster.candidates([variable for variable in unmet if not engine.store.find(variable)])
        excluded = [entry.variable for entry in entries if not entry.decays]
        excluded += [candidates.variables[position] for position in exclusions.selection.positions(candidates)]
        twin.exclude_from_weight_decay(excluded, exclusions.names)


def _warn(optimizer: Stock, twin: Stock, left: Sequence[str]) -> None:
    rate = keras_internals.stock_rate(twin)
    at_rate = "" if callable(rate) else f", at a learning rate of {float(backend.to_numpy(rate)):.3g}"
    warnings.warn(
        f"Optimizer '{optimizer.name}' becomes Keras's `{type(twin).__name__}`, which starts afresh{at_rate}. Left "
        f"behind, with the optimizer's state: {', '.join(left)}.",
        stacklevel=2,
    )
