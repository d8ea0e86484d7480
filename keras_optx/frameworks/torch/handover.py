"""Offers each gradient during the backward pass, once the rest of that pass can no longer read its variable.

Autograd knows only the uses of a variable that it differentiates. So the forward pass is watched for other uses, such
as `stop_gradient`, which a saved tensor or a recomputation would repeat later. Python code in the backward pass, such
as a custom gradient, may read any variable, so nothing is offered until all of that has run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.autograd.graph import Node

from keras_optx.interface import Tensor, Variable, keras_internals

_WITHOUT_VALUES = (type(None), bool, int, str, torch.Size, torch.dtype, torch.device, torch.layout)
_OUR_LOOKUP = "_LookupBackward"  # It is written in Python, but reads no variable.


class Handover:
    """A scope for one forward and one backward pass. `take` gets a variable's position, and its gradient.

    Without `take`, every gradient stays in `.grad`.
    """

    def __init__(self, variables: Sequence[Variable], take: Callable[[int, Any], None] | None) -> None:
        self._tensors, self._take = keras_internals.tensors_of(variables), take
        self._uses = _Uses(self._tensors)
        self._watching, self._hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._python_nodes: set[Node] = set()  # Those that have yet to run.
        self._ready: list[int] = []

    def __enter__(self) -> Self:
        if self._take:
            self._watching.enter_context(self._uses)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._watching.close()
        self._hooks.close()
        self._python_nodes.clear()

    def expect_backward(self, loss: Tensor) -> None:
        """Ends the forward pass. The next backward pass has to be that of `loss`."""
        self._watching.close()
        if not self._take:
            return
        graph = _graph_of(loss)
        held = {position for position, nodes in self._uses.found if graph.isdisjoint(nodes)}
        self._python_nodes = {node for node in graph if node in self._uses.hooked or _is_in_python(node)}
        self._uses.forget()
        for node in self._python_nodes:
            self._hooks.enter_context(node.register_hook(functools.partial(self._note_run, node)))
        for position, x in enumerate(self._tensors):
            if x.requires_grad and position not in held:
                offer = functools.partial(self._offer, self._take, position)
                self._hooks.enter_context(x.register_post_accumulate_grad_hook(offer))

    def differentiate(self, loss_fn: Callable[[], Tensor], scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs both passes, and returns the loss. The gradients that were not offered stay in `.grad`."""
        with torch.enable_grad():
            loss = loss_fn()
            self.expect_backward(loss)
            for x in self._tensors:
                x.grad = None
            scale(loss).sum().backward(inputs=self._tensors)
        return loss.detach()

    def _note_run(self, node: Node, *gradients: Any) -> None:
        self._python_nodes.discard(node)

    def _offer(self, take: Callable[[int, Any], None], position: int, tensor: Tensor) -> None:
        self._ready.append(position)
        while self._ready and not self._python_nodes:
            x = self._tensors[position := self._ready.pop()]
            if (gradient := x.grad) is not None:
                x.grad = None
                take(position, gradient)


class _Uses(torch.overrides.TorchFunctionMode):
    """Notes each operation that reads one of the tensors, or shares the memory of one."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.found: list[tuple[int, list[Node]]] = []  # A position, and the nodes that lead back to that tensor.
        self.hooked: set[Node] = set()
        self._by_id = {id(x): [position] for position, x in enumerate(tensors)}
        self._by_memory: dict[int | None, list[int]] = {}
        for position, x in enumerate(tensors):
            self._by_memory.setdefault(x.untyped_storage().data_ptr(), []).append(position)

    def forget(self) -> None:
        """Drops the references to autograd's nodes, which keep their saved tensors alive."""
        self.found, self.hooked = [], set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if torch.compiler.is_compiling():  # A compiled part's backward pass is a node in Python.
            return result
        if function is torch.Tensor.register_hook:
            self.hooked.add(args[0].grad_fn)
        output = args[0] if function is torch.Tensor.__setitem__ else result
        if not isinstance(output, _WITHOUT_VALUES):
            for x in _tensors_in([*args, *kwargs.values()] if kwargs else args):
                for position in self._positions_of(x) if x is not output else ():
                    nodes = [y.grad_fn for y in _tensors_in([output])] if x.requires_grad else []
                    self.found.append((position, nodes))
        return result

    def _positions_of(self, x: Tensor) -> Sequence[int]:
        if x.requires_grad:
            return self._by_id.get(id(x), ())
        return self._by_memory.get(_address(x), ())


def _address(x: Tensor) -> int | None:
    try:
        return x.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):  # A sparse tensor, or one under `vmap`, has no memory of its own.
        return None


def _tensors_in(items: Sequence[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors_in(item)


def _graph_of(loss: Tensor) -> set[Node]:
    graph, waiting = set(), [getattr(loss, "grad_fn", None)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in graph:
            graph.add(node)
            waiting += [following for following, _ in node.next_functions]
    return graph


def _is_in_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction) and node.name() != _OUR_LOOKUP
