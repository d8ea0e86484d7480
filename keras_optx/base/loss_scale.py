"""Dynamic loss scaling that unscales within the fused step, and keeps sparse gradients sparse."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras

from keras_optx.base.optimizer import Optimizer, entries_for, parts_of, parts_within, release_of
from keras_optx.engine import Engine, health, loops, scaling
from keras_optx.engine.roster import as_list
from keras_optx.interface import Tensor, Variable, backend
from keras_optx.saving import weight_files
from keras_optx.settings import hyperparameters
from keras_optx.step.plan import Action


@keras.saving.register_keras_serializable("keras_optx")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's `LossScaleOptimizer`, with its arguments and results, around a keras-optx optimizer.

    It checks only the used rows of a sparse gradient, unscales within the step, and offers the
    inner optimizer's attributes and methods as its own. Keras's class gives one of these when it is called with a
    keras-optx optimizer, as `compile` does under `mixed_float16`.
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(inner_optimizer, Optimizer):
            raise TypeError(f"Argument `inner_optimizer` must be a keras-optx optimizer. Received: {inner_optimizer!r}")
        scale = hyperparameters.LOSS_SCALES.check(initial_scale, "initial_scale")
        steps = hyperparameters.check_integer(dynamic_growth_steps, "dynamic_growth_steps", 1)
        release_of(inner_optimizer).check((), is_scaled=True)
        super().__init__(inner_optimizer, scale, steps, name=name, **kwargs)
        for attribute in (*self._engine.settings.specs, "_trainable_variables"):
            self.__dict__.pop(attribute, None)
        # Made at once, so that a scale can be restored before the first step.
        self.step_counter = self.add_variable((), dtype="int", name="step_counter")
        self.dynamic_scale = self.add_variable((), keras.initializers.Constant(scale), "float32", name="dynamic_scale")
        self._engine.loss_scale = self.dynamic_scale

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("inner_optimizer")
        if inner is None or name.startswith("_"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("inner_optimizer")
        if inner is not None and name in self._engine.settings.specs:
            if name == "loss_scale_factor" and value is not None:
                raise ValueError("`loss_scale_factor` cannot be set under a LossScaleOptimizer, which sets the scale.")
            setattr(inner, name, value)
        elif name != "built":
            super().__setattr__(name, value)

    @property
    def _engine(self) -> Engine:
        return parts_of(self.inner_optimizer).engine

    @property
    def built(self) -> bool:
        return self.inner_optimizer.built

    def build(self, var_list: Sequence[Variable]) -> None:
        self.inner_optimizer.build(var_list)

    def bind(self, model: keras.Model) -> Self:
        self.inner_optimizer.bind(model)
        return self

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Sequence[str] | None = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return keras.ops.multiply(loss, self.dynamic_scale)

    @backend.tracing.untraced
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None) -> None:
        self._run(Action.APPLY, grads, trainable_variables)

    @backend.tracing.untraced
    def accumulate(self, grads: Sequence[Any], variables: Sequence[Variable] | None = None) -> None:
        """Adds unscaled gradients to the sums that `step` will apply, unless they overflowed."""
        self._run(Action.ACCUMULATE, grads, variables)

    def _run(self, action: Action, grads: Sequence[Any], variables: Any) -> None:
        release_of(self.inner_optimizer).check(())
        if grads := as_list(grads, "grads"):
            stepper = parts_of(self.inner_optimizer).stepper
            entries = entries_for(self.inner_optimizer, action, variables)
            stepper.gather(action, entries, grads, functools.partial(scaling.run_if_finite, self, stepper))
            health.watch_eager_steps(stepper.engine)

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None = None) -> Tensor:
        """Takes a step down the gradient of the scaled `loss_fn()`, and returns the unscaled loss before the step."""
        return loops.minimize(self, self._engine, release_of(self.inner_optimizer), loss_fn, variables)

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        return loops.stateless_apply(self, self._engine, optimizer_variables, grads, trainable_variables)

    def check_finite(self, grads: Sequence[Any]) -> Tensor:
        return keras.ops.all(scaling.are_finite(grads))

    # State. The inner optimizer saves its own, where Keras's wrapper saves it a second time.

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with the scale under `"loss_scale"`."""
        scale = {
            "scale": float(backend.to_numpy(self.dynamic_scale)),
            "steps": int(backend.to_numpy(self.step_counter)),
        }
        return {**self.inner_optimizer.state_dict(), "loss_scale": scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get("loss_scale") if isinstance(state, Mapping) else None
        if saved is not None:
            if not isinstance(saved, Mapping):
                raise ValueError(f"The saved `loss_scale` is damaged. Received: {saved!r}")
            scale = hyperparameters.Number("[0, inf]", fixed=True).check(saved.get("scale"), "scale")
            steps = hyperparameters.check_integer(saved.get("steps"), "steps", 0)
        self.inner_optimizer.load_state_dict(state)
        if saved is not None:
            self.dynamic_scale.assign(scale)
            self.step_counter.assign(steps)

    def reset(self) -> None:
        """Resets the inner optimizer, and returns to the initial scale."""
        self.inner_optimizer.reset()
        self.dynamic_scale.assign(self.initial_scale)
        self.step_counter.assign(0)

    def set_weights(self, weights: Sequence[Any]) -> None:
        own = len(self._variables)
        self.inner_optimizer.set_weights(weights[own:])
        for variable, weight in zip(self._variables, weights, strict=False):
            variable.assign(weight)

    def save_own_variables(self, store: Any) -> None:
        weight_files.save_loss_scale(self._engine, self, store)


def new_wrapper(cls: Any, inner_optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The `__new__` of Keras's `LossScaleOptimizer` and of ours. It chooses the class by the inner optimizer."""
    stock = keras.optimizers.LossScaleOptimizer
    if cls is LossScaleOptimizer and hasattr(inner_optimizer, "optimizers"):  # A `MultiOptimizer` has no fused step.
        return stock(inner_optimizer, *args, **kwargs)
    wrapper = object.__new__(LossScaleOptimizer if cls is stock and isinstance(inner_optimizer, Optimizer) else cls)
    if not isinstance(wrapper, LossScaleOptimizer) and parts_within(inner_optimizer):
        vars(wrapper)["check_finite"] = functools.partial(_check_finite_in_every_replica, wrapper)
    return wrapper


def _check_finite_in_every_replica(wrapper: keras.optimizers.LossScaleOptimizer, grads: Sequence[Any]) -> Tensor:
    """Replaces `check_finite` of Keras's loss scaling around our optimizers, which asks only the first replica."""
    if backend.placement.has_other_workers() and hasattr(wrapper.inner_optimizer, "optimizers"):
        raise NotImplementedError(
            "On several workers, loss scaling cannot be around a `MultiOptimizer`. Use one optimizer with `groups`."
        )
    return backend.placement.in_every_replica(type(wrapper).check_finite(wrapper, grads))


new_wrapper.__signature__ = inspect.signature(keras.optimizers.LossScaleOptimizer.__init__)  # type: ignore[attr-defined]
