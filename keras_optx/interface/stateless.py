"""Code that assigns to variables, as pure functions for the frameworks that transform those, such as JAX and MLX."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_optx.interface.gradients import Gradients
from keras_optx.interface.types import Tensor, Variable

PureStep = Callable[..., list[Tensor]]  # From the variables' values, and the step's arguments, to their new values.


def pure(action: Callable[..., Any], variables: Sequence[Variable]) -> PureStep:
    def optimizer_step(values: list[Tensor], *arguments: Any) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            action(*arguments)
            return [v.value for v in variables]

    return optimizer_step


def assign(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        getattr(variable, "assign_as_it_is", variable.assign)(value)


class FunctionalGradients(Gradients):
    # Like `jax.value_and_grad`, for a function that returns other values after the loss.
    value_and_grad: Callable[..., Any]

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        assert variables is not None
        assigned: dict[int, Variable] = {}  # Moving statistics and seeds.

        class Recording(keras.StatelessScope):
            def add_update(self, update: tuple[Variable, Tensor]) -> None:
                assigned[id(update[0])] = update[0]
                super().add_update(update)

        def scaled_loss(values: list[Tensor]) -> tuple[Tensor, Any]:
            with Recording(list(zip(variables, values, strict=True)), collect_losses=True):
                loss = keras.ops.convert_to_tensor(loss_fn())
                return self.backend.sum(scale(loss)), (loss, [variable.value for variable in assigned.values()])

        (_, (loss, values)), gradients = self.value_and_grad(scaled_loss)([v.value for v in variables])
        assign(list(assigned.values()), values)
        return loss, list(map(self.downhill, gradients)), variables
