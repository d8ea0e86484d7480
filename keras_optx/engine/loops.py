"""What an optimizer and its loss-scaling wrapper offer to training loops alike."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras

from keras_optx.engine.engine import Engine
from keras_optx.engine.release import Release
from keras_optx.engine.roster import as_list
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.state import counters
from keras_optx.state.table import unless_zeros


class Stepping(Protocol):
    """An optimizer, or the loss scaling around one."""

    @property
    def variables(self) -> list[keras.Variable]: ...
    def scale_loss(self, loss: Tensor) -> Tensor: ...
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None) -> None: ...


def minimize(
    optimizer: Stepping,
    engine: Engine,
    release: Release,
    loss_fn: Callable[[], Tensor],
    variables: Sequence[Variable] | None,
) -> Tensor:
    if not callable(loss_fn):
        raise TypeError(f"Argument `loss_fn` must be a function that returns the loss. Received: {loss_fn!r}")
    if variables is not None:
        variables = as_list(variables, "variables")
    elif not backend.gradients.finds_variables:
        variables = engine.listed_variables() if engine.owner.built else engine.link.bound_variables()
        if variables is None:
            raise ValueError(
                f"On {backend.name}, `minimize` needs `variables`, or an optimizer that is built or bound."
            )
    if release.is_on and variables:
        return release.minimize(optimizer, loss_fn, variables)
    loss, gradients, variables = backend.gradients.differentiate(loss_fn, variables, optimizer.scale_loss)
    if not variables:
        raise ValueError("`loss_fn` uses no trainable variable.")
    optimizer.apply(gradients, variables)
    return loss


def stateless_apply(
    optimizer: Stepping, engine: Engine, state: Sequence[Tensor], gradients: Sequence[Tensor], values: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    if backend.name == "tensorflow":
        raise ValueError("stateless_apply is not supported with the TensorFlow backend, as in Keras.")
    if not engine.owner.built:
        raise ValueError("To call `stateless_apply`, the optimizer must be built: call `optimizer.build(variables)`.")
    own, variables = optimizer.variables, engine.listed_variables()
    for argument, given, expected in (("optimizer_variables", state, own), ("trainable_variables", values, variables)):
        if len(given) != len(expected):
            raise ValueError(
                f"Argument `{argument}` must hold {len(expected)} tensors. Received {len(given)}. If layers were "
                "frozen or unfrozen, call `optimizer.build(model.trainable_variables)`."
            )
    with keras.StatelessScope([*zip(variables, values, strict=True), *zip(own, state, strict=True)]):
        counters.push_views(own)
        if (model := engine.link.stepping_model()) is None:  # The user's own loop may have zeroed the whole state.
            table = engine.store.table
            table.assign(unless_zeros(table.value, backend.constant(engine.table.values, table.dtype)))
        elif keras_internals.has_stock_train_step(model):
            gradients = list(map(backend.gradients.downhill, gradients))
        optimizer.apply(gradients, variables)
        return [variable.value for variable in variables], [counters.current_value(variable) for variable in own]
