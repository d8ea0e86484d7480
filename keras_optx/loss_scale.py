"""Dynamic loss scaling that costs what the gradients cost."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras

from keras_optx.backends import Tensor, Variable, backend
from keras_optx.engine import health, loops, scaling
from keras_optx.engine.roster import as_list
from keras_optx.engine.stepper import Stepper
from keras_optx.optimizer import Optimizer, entries_for, parts_of, release_of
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
        for attribute in (*parts_of(inner_optimizer).engine.settings.specs, "_trainable_variables"):
            self.__dict__.pop(attribute, None)
        # Made at once, so that a scale can be restored before the first step.
        self.step_counter = self.add_variable((), dtype="int", name="step_counter")
        self.dynamic_scale = self.add_variable((), keras.initializers.Constant(scale), "float32", name="dynamic_scale")
        parts_of(inner_optimizer).engine.loss_scale = self.dynamic_scale

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("inner_optimizer")
        if inner is None or name.startswith("_"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("inner_optimizer")
        if inner is not None and name in parts_of(inner).engine.settings.specs:
            if name == "loss_scale_factor" and value is not None:
                raise ValueError("`loss_scale_factor` cannot be set under a LossScaleOptimizer, which sets the scale.")
            setattr(inner, name, value)
        elif name != "built":
            super().__setattr__(name, value)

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

    @backend.untraced
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None) -> None:
        self._run(Action.APPLY, grads, trainable_variables)

    @backend.untraced
    def accumulate(self, grads: Sequence[Any], variables: Sequence[Variable] | None = None) -> None:
        """Adds unscaled gradients to the sums that `step` will apply, unless they overflowed."""
        self._run(Action.ACCUMULATE, grads, variables)

    def _run(self, action: Action, grads: Sequence[Any], variables: Any) -> None:
        release_of(self.inner_optimizer).check(())
        if grads := as_list(grads, "grads"):
            stepper, entries = (
                parts_of(self.inner_optimizer).stepper,
                entries_for(self.inner_optimizer, action, variables),
            )
            stepper.gather(action, entries, grads, functools.partial(scaling.run_if_finite, self, stepper))
            health.watch_eager_steps(stepper.engine)

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None = None) -> Tensor:
        """As the inner optimizer's, with the loss scaled."""
        inner = self.inner_optimizer
        return loops.minimize(self, parts_of(inner).engine, release_of(inner), loss_fn, variables)

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        return loops.stateless_apply(
            self, parts_of(self.inner_optimizer).engine, optimizer_variables, grads, trainable_variables
        )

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
        weight_files.save_loss_scale(parts_of(self.inner_optimizer).engine, self, store)


def new_wrapper(cls: Any, inner_optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The `__new__` of Keras's class, and so of ours. It makes the one that suits the inner optimizer."""
    stock = keras.optimizers.LossScaleOptimizer
    if cls is LossScaleOptimizer and hasattr(inner_optimizer, "optimizers"):  # It has no one fused step to unscale in.
        return stock(inner_optimizer, *args, **kwargs)
    wrapper = object.__new__(LossScaleOptimizer if cls is stock and isinstance(inner_optimizer, Optimizer) else cls)
    if not isinstance(wrapper, LossScaleOptimizer) and Stepper.all_in(inner_optimizer):
        # By itself it would go by the first replica's gradients alone.
        vars(wrapper)["check_finite"] = lambda grads: backend.in_every_replica(cls.check_finite(wrapper, grads))
    return wrapper


new_wrapper.__signature__ = inspect.signature(keras.optimizers.LossScaleOptimizer.__init__)  # type: ignore[attr-defined]
