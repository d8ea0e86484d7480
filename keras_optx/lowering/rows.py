"""A sparse gradient as the portable lowering takes it."""

import functools
import math

from keras_optx.interface import Rows, Tensor, backend
from keras_optx.lowering.job import Visit

# Up to these sizes a pass over the whole table is quicker, to run and to compile, than finding the distinct rows.
_FEW_ELEMENTS = {Visit.PADDED: 1 << 20, Visit.LISTED: 1 << 15}
_FEW_ROWS_PER_LOOKUP = 4


class SparseGradient:
    """A sparse gradient whose forms are computed when a job first asks. All leave out indices that name no row."""

    def __init__(self, given: Rows, shape: tuple[int, ...]) -> None:
        self._given = given
        self._shape = shape

    def is_best_dense(self, visit: Visit) -> bool:
        lookups = self._given.indices.shape[0] or 0  # TensorFlow may not know it yet.
        return math.prod(self._shape) <= _FEW_ELEMENTS[visit] or self._shape[0] <= _FEW_ROWS_PER_LOOKUP * lookups

    @functools.cached_property
    def distinct(self) -> Rows:
        return backend.rows.sum_duplicates(self._given, self._shape[0])

    def dense(self) -> Tensor:
        return self._added_up(self._given.values, self._shape[1:])

    def marks(self) -> Tensor:
        """For each row, a number that is 0 unless it is listed."""
        return self._added_up(backend.cast(self._given.indices * 0 + 1, "float32"), ())

    def _added_up(self, values: Tensor, row_shape: tuple[int, ...]) -> Tensor:
        indices, count = self._given.indices, self._shape[0]
        if backend.portable_name == "xla":  # It drops strays by itself.
            return backend.rows.dense(Rows(indices, values), (count, *row_shape))
        indices = backend.functions["clip"](backend.cast(indices, "int64"), -1, count) % (count + 1)  # To a spare row.
        return backend.rows.dense(Rows(indices, values), (count + 1, *row_shape))[:count]
