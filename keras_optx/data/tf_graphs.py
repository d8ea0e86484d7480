"""Finds random numbers and other hidden state in TensorFlow's graphs, without importing TensorFlow."""

# ruff: noqa: SLF001

import inspect
import re
from collections.abc import Iterator
from typing import Any

# Operations that keep a generator of their own, which nothing can read or set.
_DRAWS = re.compile(r"Random(?!Dataset)\w+|(Parameterized)?TruncatedNormal|Multinomial|SampleDistortedBoundingBox\w*")
# Those that keep state elsewhere: in a variable, as Keras's seeds do, or in Python.
_WRITES = re.compile(r"Assign\w*VariableOp|Rng\w+|\w*PyFunc")
# Stages that forget an epoch, or that note only that one has begun.
_FORGETFUL = re.compile(
    r"_?(Tensor|TensorSlice|Range|(Padded|Parallel)?Batch|Unbatch|Rebatch|(Parallel)?(Map|Interleave)|FlatMap|Filter"
    r"|Prefetch|Shuffle|Zip|Take|Skip|Shard|Window|GroupByWindow|Options|Restructured|AssertCardinality|TFRecord"
    r"|TextLine|FixedLengthRecord)Dataset(V2)?"
)


def reading_leaves_no_trace(dataset: Any) -> bool:
    """Whether later epochs of a dataset are the same, however much of this one is read."""
    stages = list(_stages(dataset))
    in_sequence = (node for stage in stages if not _is_parallel(stage) for node in _nodes_of_stage(stage))
    has_state = any(_DRAWS.fullmatch(node.op) or _WRITES.fullmatch(node.op) for node in in_sequence)
    return not has_state and all(_FORGETFUL.fullmatch(type(stage).__name__) for stage in stages)


def draws_without_a_seed(dataset: Any) -> bool:
    stages = list(_stages(dataset))
    seeds = [(int(stage._seed), int(stage._seed2)) for stage in stages if hasattr(stage, "_seed2")]
    draws = (node for stage in stages for node in _nodes_of_stage(stage) if _DRAWS.fullmatch(node.op))
    return (0, 0) in [*seeds, *((node.attr["seed"].i, node.attr["seed2"].i) for node in draws)]


def depends_on_timing(dataset: Any) -> bool:
    for stage in filter(_is_parallel, _stages(dataset)):
        operations = (node.op for node in _nodes_of_stage(stage) if "PyFunc" not in node.op)
        if any(_DRAWS.fullmatch(name) or _WRITES.fullmatch(name) for name in operations):
            return True
        if getattr(stage, "_deterministic", None) == "false":
            return True
    return False


def step_draws(train_function: Any) -> bool:
    """Whether the step that Keras has traced uses `tf.random`, as opposed to a stateless operation."""
    graphs = _graphs_within(inspect.unwrap(train_function, stop=inspect.isfunction), set())
    return any(_DRAWS.fullmatch(node.op) for graph in graphs for node in _nodes(graph))


def _graphs_within(function: Any, seen: set[int]) -> Iterator[Any]:
    """The traced graphs of a function, and of those in its closure, where Keras keeps its `tf.function`s."""
    if hasattr(type(function), "_list_all_concrete_functions"):
        yield from (concrete.graph for concrete in function._list_all_concrete_functions())
    elif inspect.isfunction(function) and id(function) not in seen:
        seen.add(id(function))
        for inner in inspect.getclosurevars(function).nonlocals.values():
            yield from _graphs_within(inner, seen)


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for earlier in getattr(dataset, "_inputs", list)():  # A distributed dataset does not show them.
        yield from _stages(earlier)


def _is_parallel(stage: Any) -> bool:
    return "Parallel" in type(stage).__name__


def _nodes_of_stage(stage: Any) -> list[Any]:
    return [node for wrapper in getattr(stage, "_functions", list)() for node in _nodes(wrapper.function.graph)]


def _nodes(graph: Any) -> list[Any]:
    definition = graph.as_graph_def()
    return [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
