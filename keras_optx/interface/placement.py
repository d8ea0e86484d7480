"""Devices and replicas, where the framework leaves them to the optimizer."""

import contextlib
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from keras_optx.interface import keras_internals
from keras_optx.interface.types import Copies, Rows, Tensor, Variable


class Placement:
    """Knows where variables are. By default there is one copy of each, in one place."""

    slices_slots = False  # Whether each replica gets a slice of every slot, and not some slots whole.
    updates_rows_of_shards = True  # Whether a variable that is split among devices takes sparse gradients.
    narrows_initial_values = False  # Whether Keras makes float32 of what a new variable's initializer returns.

    def check_context(self, own: Variable, variables: Sequence[Variable]) -> None:
        """Raises if the optimizer that has `own` cannot rightly step `variables` where it is being called."""

    def is_asynchronous(self) -> bool:
        """Whether other workers step the same variables, each in its own time."""
        return False

    def replica_count(self) -> int:
        return 1

    def has_other_workers(self) -> bool:
        """Whether some of the replicas are in other processes."""
        return False

    def is_mirrored(self, variable: Variable) -> bool:
        """Whether each replica has a copy of its own."""
        return False

    def copies(self, variable: Variable) -> Sequence[Variable]:
        """The plain variables behind `variable` that a step in this process writes."""
        return (variable,)

    def site(self, copy: Variable) -> Hashable:
        """The device or the servers that hold one of `copies`."""
        return None

    def at(self, site: Hashable) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def averages_densely(self, model: Any, table: Variable) -> bool:
        """Whether the framework itself averages all of the table's gradient over processes."""
        return False

    def beside(
        self, variable: Variable, to_copy: bool = False, owner: int | None = None
    ) -> AbstractContextManager[Any]:
        """A scope whose new variables live where `variable` does, or its copy on the replica `owner`.

        With `to_copy`, their initializer may read `variable`.
        """
        return contextlib.nullcontext()

    def recurring_names(self) -> AbstractContextManager[Any]:
        """A scope in which the framework's names for new variables leave out the optimizer's name, which is unique."""
        return contextlib.nullcontext()

    # Sharing out the state.

    def shares(self, variable: Variable) -> int:
        """The number of replicas that can share the variable's state. Raises if their kind of distribution cannot."""
        return 1

    def holds_share(self, owner: int | None) -> bool:
        """Whether this process has the slots of the replica `owner`."""
        return True

    def whole(self, slot: Variable, shape: tuple[int, ...], owner: int) -> Variable:
        """A slot that one replica holds, as a variable that every process can read and assign."""
        return slot

    def shards_of(self, variable: Variable) -> tuple[int, ...]:
        """Into how many parts the model's own layout splits each axis; or nothing, if it has none."""
        return ()

    def unsplit(self, x: Tensor) -> Tensor:
        """All of a tensor, for operations that the framework cannot spread over processes."""
        return x

    def slot_layout(self, variable: Variable | None, shape: tuple[int, ...], is_shared_out: bool) -> dict[str, Any]:
        """The arguments that lay a new slot out over the devices, following the variable's first axes."""
        return keras_internals.layout_like(variable, len(shape))

    def has_other_processes(self) -> bool:
        """Whether a step may itself have to exchange values with other processes."""
        return False

    def among_processes(self, lowering: Any) -> Any:
        """Wraps a `Lowering` so that it makes those exchanges, where `has_other_processes` holds."""
        raise NotImplementedError

    def process(self) -> tuple[int, int]:
        """The index of this process among those that train together, and their count."""
        return 0, 1

    def summed_over_processes(self, values: np.ndarray) -> np.ndarray:
        """Sums `values` over the processes, outside a step. Every process has to call it."""
        return values

    # Stepping together.

    def once(self, action: Callable[[], Any]) -> None:
        action()

    def together(self, step: Callable[[list[Any]], None], gradients: list[Any]) -> None:
        """Calls `step` once for all replicas. If there are several, it gets each gradient as `Copies`."""
        step(gradients)

    def summed(self, gradients: Sequence[Any], variables: Sequence[Variable], but: Container[int] = ()) -> list[Any]:
        """The sums over the replicas, for each copy of each variable. Those at the positions `but` stay as they are."""
        return list(gradients)

    def on_all_replicas(self, conditions: Copies) -> Tensor:
        """Whether the conditions hold, here and on every other worker."""
        raise NotImplementedError

    def in_every_replica(self, condition: Tensor) -> Tensor:
        """Whether `condition` holds on all replicas, for code that each replica runs with its own."""
        return condition

    def used_rows(self, total: Variable, marks: Variable | None) -> Rows:
        """The rows of `total` that are marked, or that hold anything."""
        raise NotImplementedError

    def broadcast_variables(self, variables: Sequence[Variable]) -> None:
        """Gives every replica the first one's values."""
