"""Computing gradients, and bringing those that a caller hands over into standard form."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras

from keras_optx.interface.types import BackendPart, Rows, Tensor, Variable


class Gradients(BackendPart):
    finds_variables = False  # Whether `differentiate` can tell which variables a loss uses.
    are_handed_over = False  # Whether the framework can call us with each gradient during a backward pass.

    def standardized(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        """`given` as a tensor or as rows of type `dtype`. The caller checks whatever is known of its shape."""
        return self.converted(keras.ops.convert_to_tensor(given), dtype)

    def converted(self, x: Tensor, dtype: str) -> Tensor:
        """Casts `x`, and raises rather than drop an imaginary part."""
        if (own := self.backend.dtype_of(x)).startswith("complex") and not dtype.startswith("complex"):
            raise TypeError(f"it is {own}, and the variable is real. Pass its real part")
        return self.backend.cast(x, dtype)

    def form(self, shape: tuple[int, ...], dtype: str) -> Hashable:
        """What `forms_of` gives for a dense tensor that needs no conversion."""
        return shape, dtype

    def forms_of(self, given: Sequence[Any]) -> list[Hashable] | None:
        """The shape and type of many gradients at once, or `None` if they have to be checked one by one."""
        return None

    def is_dense(self, given: Any, dtype: str) -> bool:
        """Whether `given` is a dense tensor of that type."""
        return (
            keras.ops.is_tensor(given) and not hasattr(given, "dense_shape") and self.backend.dtype_of(given) == dtype
        )

    def shape_of(self, x: Tensor) -> tuple[int | None, ...]:
        return tuple(x.shape)

    def apart_from(self, gradients: list[Any], variables: Sequence[Variable]) -> list[Any]:
        """The gradients, in memory that writing `variables` does not change."""
        return gradients

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        """The loss, the gradients of the scaled loss, and the variables that they are for."""
        raise NotImplementedError(
            "keras-optx computes gradients on the tensorflow, jax, torch and mlx backends, and this is "
            f"{self.backend.name}. Pass your own gradients to `apply`."
        )

    def downhill(self, gradient: Any) -> Any:
        """Turns the framework's own gradient into one whose subtraction lowers the loss."""
        return gradient

    def handing_over(self, variables: Sequence[Variable], take: Callable[[int, Any], None] | None) -> Any:
        """A scope for one forward and backward pass, in which `take` gets each gradient that may be applied early."""
        raise NotImplementedError

    def drop(self, variables: Sequence[Variable]) -> None:
        """Frees the gradients that a backward pass has left on the variables."""
