"""What the matrix optimizers share: which variables they take, and the two sides of a matrix."""

from typing import Any, NamedTuple

from keras_optx.rules import Axes, Role, Split, Value, limit, matrix_shape, path_matches, stack_shape
from keras_optx.stacks import Tensor, product, symmetric_product

_LARGEST_GRADIENT = 1e12  # float32 holds the sum of all its squares.


class View(NamedTuple):
    """A variable as a matrix, or as a stack of them."""

    split: Split
    rows: int
    columns: int
    stack: tuple[int, ...] = ()
    has_inputs_as_rows: bool = True

    def __str__(self) -> str:
        return "".join(f"{count} of " for count in self.stack) + f"{self.rows} x {self.columns}"


def is_excluded(optimizer: Any, variable: Any) -> bool:
    is_embedding = optimizer.exclude_embeddings and path_matches(variable, ["(?i)embedding"])
    return is_embedding or path_matches(variable, optimizer.exclude_layers)


def has_inputs_as_rows(role: Role) -> bool:
    """PyTorch lays out a table as Keras does, and takes its rows for outputs."""
    return role.kind != "embedding" and role.inputs <= role.outputs


def view_of(optimizer: Any, variable: Any) -> View | None:
    """The variable as a matrix, or `None` if it is excluded or is no linear map with several rows and columns."""
    shape, role = tuple(variable.shape), optimizer.role_of(variable)
    split, kind = (optimizer.get_hyperparameter(name, variable) for name in ("matrix_split", "role"))
    if kind is None and is_excluded(optimizer, variable):
        return None
    role = role._replace(kind=kind or role.kind)
    if len(shape) < 2 or not role.is_linear or (role.kind == "embedding" and optimizer.exclude_embeddings):
        return None
    split = _split_of(role, shape) if split is None else split
    try:
        rows, columns = matrix_shape(shape, split)
    except ValueError as error:
        path = getattr(variable, "path", variable.name)
        raise ValueError(f"Variable '{path}' cannot be seen as a matrix: {error}") from None
    view = View(split, rows, columns, stack_shape(shape, split), isinstance(split, Axes) or has_inputs_as_rows(role))
    return view if min(rows, columns) > 1 else None


def _split_of(role: Role, shape: tuple[int, ...]) -> Split:
    """The variable's split in its plainest form, since only variables with equal splits share their products."""
    first, second = sorted([role.inputs, role.outputs])
    if not first:
        return None
    if (*first, *second) != tuple(range(len(shape))):
        return Axes(role.stack, role.inputs, role.outputs)
    return None if matrix_shape(shape, len(first)) == matrix_shape(shape) else len(first)


def bounded(g: Value) -> Value:
    return limit(g, _LARGEST_GRADIENT)


class Side(NamedTuple):
    """The rows of a matrix, which a product on the left mixes, or its columns."""

    name: str
    axis: int  # In a stack.

    def gram(self, x: Tensor, exact: bool = True) -> Tensor:
        return symmetric_product(x, x, transpose_a=self.axis == 2, transpose_b=self.axis == 1, exact=exact)

    def mixed(self, x: Tensor, by: Tensor, transposed: bool = False, exact: bool = True) -> Tensor:
        """`by @ x` on the left, and `x @ by.T` on the right."""
        if self.axis == 1:
            return product(by, x, transpose_a=transposed, exact=exact)
        return product(x, by, transpose_b=not transposed, exact=exact)


LEFT, RIGHT = Side("left", 1), Side("right", 2)
