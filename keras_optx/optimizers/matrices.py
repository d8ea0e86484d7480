"""What the matrix optimizers share: which variables they take, and arithmetic on stacks of matrices."""

from typing import Any, NamedTuple

from keras_optx.backends import Tensor, backend
from keras_optx.optimizer import Optimizer, parts_of
from keras_optx.rules import Value, limit, matrix_shape, path_matches
from keras_optx.settings import DEFAULT
from keras_optx.settings.selection import path_of

product = backend.product

_NOT_A_LINEAR_MAP = "(^|[/_])(bias|gamma|beta|scale)(:0)?$"  # Some have several axes, as attention's biases do.
_LARGEST_GRADIENT = 1e12  # float32 holds the sum of all its squares.


def setting_for(optimizer: Optimizer, variable: Any, name: str) -> Any:
    """Its value in the variable's group."""
    engine = parts_of(optimizer).engine
    return engine.settings.get(entry.group if (entry := engine.store.find(variable)) else DEFAULT, name)


def is_excluded(optimizer: Any, variable: Any) -> bool:
    return path_matches(variable, [*optimizer.exclude_layers, *["(?i)embedding"] * optimizer.exclude_embeddings])


def as_matrix(variable: Any, split: int | None) -> tuple[int, int] | None:
    """Its rows and columns, if it is a linear map with several of each."""
    if len(variable.shape) < 2 or path_matches(variable, [_NOT_A_LINEAR_MAP]):
        return None
    try:
        shape = matrix_shape(tuple(variable.shape), split)
    except ValueError as error:
        raise ValueError(f"Variable '{path_of(variable)}' cannot be seen as a matrix: {error}") from None
    return shape if min(shape) > 1 else None


def bounded(g: Value) -> Value:
    return limit(g, _LARGEST_GRADIENT)


class Side(NamedTuple):
    """The rows of a matrix, which a product on the left mixes, or its columns."""

    name: str
    axis: int  # In a stack.

    def gram(self, x: Tensor) -> Tensor:
        return product(x, x, transpose_a=self.axis == 2, transpose_b=self.axis == 1)

    def mixed(self, x: Tensor, by: Tensor, transposed: bool = False) -> Tensor:
        """`by @ x` on the left, and `x @ by.T` on the right."""
        return product(by, x, transpose_a=transposed) if self.axis == 1 else product(x, by, transpose_b=not transposed)


LEFT, RIGHT = Side("left", 1), Side("right", 2)


def total(x: Tensor) -> Tensor:
    return backend.reshape(backend.sum(x, (1, 2)), (-1, 1, 1))


def normalized(x: Tensor) -> Tensor:
    """Each matrix over its largest entry, so that what follows neither overflows nor underflows."""
    largest = backend.reshape(backend.max(backend.reshape(abs(x), (x.shape[0], -1)), 1), (-1, 1, 1))
    return x / backend.apply("where", largest, largest, largest + 1)


def decomposed(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, in no particular unit, and the eigenvectors. They are NaN for a matrix that is not finite."""
    gram = normalized(gram)
    spoiled = total(gram - gram)
    values, vectors = backend.eigh(backend.apply("where", spoiled, backend.full((), 0, backend.dtype_of(gram)), gram))
    return values[:, None, :] + spoiled, vectors + spoiled
