"""What the native lowering owes to PyTorch."""

import keras
import numpy as np
import pytest
from forks import TRAIN, Process
from helpers import ON_CUDA, ON_GPU, Sparse, apply, assert_close, assert_same_bits, snapshot, tensor, variable

import keras_optx as ox

pytestmark = pytest.mark.only("torch")


def test_tensors_that_are_not_contiguous(lowering):
    w, gradient = variable(np.zeros((2, 3))), np.arange(6.0).reshape(3, 2)
    w.value.data = tensor(np.ones((3, 2)), w).t()
    optimizer = ox.SGD(1, momentum=0.5)
    optimizer.apply([tensor(gradient, w).t()], [w])
    optimizer.apply([tensor(1, w).expand(2, 3)], [w])
    assert_close([w], [-1.5 * gradient.T])
    assert not w.value.is_contiguous()
    assert optimizer.lowering == lowering


def test_autograd_notices_that_a_saved_weight_was_overwritten(lowering):
    w = variable([1, 2])
    loss = (w.value * w.value).sum()
    apply(ox.SGD(1), [[1, 1]], [w])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_whose_data_was_replaced(native):
    w, optimizer = variable([0, 0], name="victim"), ox.SGD(1)
    apply(optimizer, [[1, 1]], [w])
    w.value.data = tensor([5, 5], w)
    apply(optimizer, [[1, 1]], [w])
    assert_close([w], [[4, 4]])
    w.value.data = tensor([5], w)
    with pytest.raises(ValueError, match="'victim' now holds"):
        apply(optimizer, [[1, 1]], [w])


@pytest.mark.skipif(ON_CUDA, reason="A GPU drops the row.")
def test_a_bad_index_is_named_and_nothing_is_written(native):
    variables, optimizer = [variable([1]), variable(np.ones((3, 1)), name="victim")], ox.Adam()
    optimizer.build(variables)
    before = snapshot(variables + optimizer.variables)
    with pytest.raises(ValueError, match="'victim' has index 3 at position 1"):
        apply(optimizer, [[1], Sparse([0, 3], [1, 1])], variables)
    assert_same_bits(snapshot(variables + optimizer.variables), before)


@pytest.mark.slow
def test_a_step_inside_torch_compile_leaves_the_graph(lowering):
    import torch

    w, optimizer = variable([1.0]), ox.SGD(0.25, momentum=0.5)
    step = torch.compile(lambda g: optimizer.apply([g * 2], [w]), backend="eager")
    for _ in range(2):
        step(keras.ops.ones(1))
    assert_close([w], [[-0.25]])
    assert optimizer.lowering == lowering


@pytest.mark.skipif(not ON_GPU, reason="It needs a GPU.")
def test_a_step_uses_the_current_stream_and_never_waits(native):
    import torch

    w, optimizer = variable(np.zeros(1 << 20)), ox.SGD(1, guards=[ox.guards.SkipNonFinite(), ox.guards.ClipNorm(1e9)])
    optimizer.apply([torch.zeros_like(w.value)], [w])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)  # About a second.
        optimizer.apply([torch.ones_like(w.value)], [w])
        assert not stream.query()
    stream.synchronize()
    assert (w.numpy() == -1).all()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_four_processes_on_an_empty_cache_build_once(tmp_path):
    processes = [Process(TRAIN, KERAS_OPTX_CACHE=tmp_path, KERAS_OPTX_LOWERING="auto") for _ in range(4)]
    results = [process.communicate() for process in processes]
    assert [output for output, _ in results] == ["native-cpu\n"] * 4
    assert sum("building the native library" in errors for _, errors in results) == 1


@pytest.mark.parametrize(
    ("arguments", "most"),
    [
        ({}, 5),
        ({"global_clipnorm": 1.0, "use_ema": True}, 12),
        # 17 of them note which variables were not finite.
        ({"guards": [ox.guards.SkipNonFinite(), ox.guards.ClipNorm(1.0)]}, 57),
    ],
    ids=["plain", "clipped", "guarded"],
)
def test_a_steady_step_launches_few_small_operations_and_copies_no_constant(arguments, most, native, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view and not function.__name__.startswith("empty"):
                launched.append(function)
            return function(*args, **kwargs or {})

    variables, optimizer, launched = [variable([1, 2]) for _ in range(3)], ox.AdamW(**arguments), []
    gradients = [keras.ops.ones(2)] * 3
    optimizer.apply(gradients, variables)
    monkeypatch.setattr(type(ox.interface.backend), "constant", None)
    with Noting():
        optimizer.apply(gradients, variables)
    assert 0 < len(launched) <= most, launched
