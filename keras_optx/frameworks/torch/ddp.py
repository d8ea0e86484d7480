"""Tables under `DistributedDataParallel`, whose own all-reduce would send all of their rows.

It goes on averaging every other variable. The tables are averaged at the end of the same backward pass, so `.grad`
holds what it always would, whichever optimizer reads it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import torch
import torch.distributed

from keras_optx.frameworks.torch import lookups
from keras_optx.frameworks.torch.parallel import from_all
from keras_optx.interface.types import Rows, Tensor

PRIVATE_PARTS = (
    "_check_reducer_finalized",
    "_comm_hooks",
    "_ddp_init_helper",
    "_delay_all_reduce_params",
    "_remove_autograd_hooks",
)
_ABSENT, _DENSE = -1, -2  # In place of a number of rows.
_exchanges: "weakref.WeakKeyDictionary[Any, _Exchange]" = weakref.WeakKeyDictionary()


def send_by_rows(parallel: Any, tables: Sequence[Sequence[Tensor]] | None, is_new: bool) -> None:
    """Has every process average the gradients of `tables` by rows. With a communication hook, only the lazy tables."""
    if parallel not in _exchanges:
        is_supported = not lookups.FOR_ROWS.absence and all(hasattr(parallel, name) for name in PRIVATE_PARTS)
        if tables is None or not is_supported:
            return
        if parallel.static_graph or parallel.mixed_precision or parallel._delay_all_reduce_params:
            return
        _exchanges[parallel] = _Exchange(parallel, is_new)
    _exchanges[parallel].choose(parallel, *tables or ((), ()))


def is_sent_by_rows(parallel: Any, table: Tensor) -> bool:
    return parallel in _exchanges and any(table is other for other in _exchanges[parallel].tables)


class _Exchange:
    def __init__(self, parallel: Any, is_new: bool) -> None:
        self._parallel = weakref.ref(parallel)
        self._needed: Sequence[Tensor] = ()
        self._preferred: Sequence[Tensor] = ()
        self.tables: list[Tensor] = []
        self._reduced = _ids(_trainable(parallel)) if is_new else None
        self._hooks: list[Any] = []
        self._is_armed = self._has_accumulated = self._is_queued = False

    def choose(self, parallel: Any, needed: Sequence[Tensor], preferred: Sequence[Tensor]) -> None:
        """Sets which tables go by rows, and has DDP reduce the rest, including any that have been unfrozen."""
        self._needed, self._preferred = needed, preferred
        parameters, chosen = _trainable(parallel), set(_ids([*needed, *(() if parallel._comm_hooks else preferred)]))
        tables, reduced = [x for x in parameters if id(x) in chosen], [x for x in parameters if id(x) not in chosen]
        if not parameters or (_ids(reduced), _ids(tables)) == (self._reduced, _ids(self.tables)):
            return
        self.tables, self._reduced = tables, _ids(reduced)
        # A reducer has to have a parameter. It waits for nothing until one gets a gradient.
        _renew_reducer(parallel, reduced or [torch.nn.Parameter(parameters[0].new_zeros(1))])
        while self._hooks:
            self._hooks.pop().remove()
        if tables:
            self._hooks += [x.register_post_accumulate_grad_hook(self._note_gradient) for x in parameters]
            self._hooks += [parallel.register_forward_pre_hook(self._begin), parallel.register_forward_hook(self._arm)]

    def _begin(self, parallel: Any, inputs: Any) -> None:
        if parallel._comm_hooks and self._preferred:
            self.choose(parallel, self._needed, ())

    def _arm(self, parallel: Any, inputs: Any, outputs: Any) -> None:
        if torch.is_grad_enabled():
            self._is_armed, self._has_accumulated, self._is_queued = parallel.require_backward_grad_sync, False, False
            for output in keras.tree.flatten(outputs):
                if getattr(output, "grad_fn", None) is not None:
                    output.register_hook(self._queue)  # Before any nested backward pass, whose end is not the end.

    def _note_gradient(self, parameter: Tensor) -> None:
        self._has_accumulated = True
        self._queue()

    def _queue(self, *_: Any) -> None:
        if self._is_armed and not self._is_queued:
            self._is_queued = True
            # After DDP's own ending, which is queued later.
            lookups.at_end_of_backward(lambda: lookups.at_end_of_backward(self._average))

    def _average(self) -> None:
        self._is_queued = False
        if self._has_accumulated and self.tables and (parallel := self._parallel()):  # Not after `autograd.grad`.
            self._is_armed = False
            parallel._check_reducer_finalized()  # Or it would tell of an unused variable only after this step.
            _average(self.tables, parallel.process_group)


def _ids(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(id, tensors))


def _trainable(parallel: Any) -> list[Tensor]:
    named = parallel.module.named_parameters()
    return [x for name, x in named if x.requires_grad and name not in parallel.parameters_to_ignore]


def _renew_reducer(parallel: Any, parameters: list[Tensor]) -> None:
    own_tables = (m for m in parallel.module.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag))
    sparse = {id(table.weight) for table in own_tables if table.sparse}
    parallel._remove_autograd_hooks()
    parallel._ddp_init_helper(parameters, [id(x) in sparse for x in parameters], {}, False)
    hooks, parallel._comm_hooks = parallel._comm_hooks, []
    for hook, state in hooks:
        parallel.register_comm_hook(state, hook)


def _average(tables: Sequence[Tensor], group: Any) -> None:
    """Every process takes part for every table, whichever it has looked up."""
    own = [x.grad.rows() if lookups.has_rows(x.grad) else x.grad for x in tables]
    counts = [len(g.indices) if type(g) is Rows else _ABSENT if g is None else _DENSE for g in own]
    of_all = torch.stack(from_all(torch.tensor(counts, device=tables[0].device), group), 1).tolist()
    for table, gradient, lengths in zip(tables, own, of_all, strict=True):
        if _DENSE in lengths:
            total = torch.zeros_like(table) if gradient is None else table.grad.to_dense().contiguous() / len(lengths)
            torch.distributed.all_reduce(total, group=group)
            table.grad = total
        elif max(lengths) != _ABSENT:
            indices, values = gradient or (table.new_zeros(0, dtype=torch.long), table.new_zeros(0, table.shape[1]))
            rows = Rows(_joined(indices, lengths, group), _joined(values / len(lengths), lengths, group))
            table.grad = lookups.RowGradient([rows], table.shape)


def _joined(x: Tensor, lengths: Sequence[int], group: Any) -> Tensor:
    padded = torch.cat([x, x.new_zeros((max(lengths) - len(x), *x.shape[1:]))])
    return torch.cat([part[: max(n, 0)] for part, n in zip(from_all(padded, group), lengths, strict=True)])
