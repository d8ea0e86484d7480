"""Nothing but plain memory reaches native code."""

import keras
import numpy as np
import pytest
from forks import Process, run_python
from helpers import (
    KERAS_VERSION,
    ON_GPU,
    Sparse,
    apply,
    assert_close,
    fit,
    needs_fork,
    small_model,
    snapshot,
    tensor,
    variable,
)

import keras_optx as ox

pytestmark = pytest.mark.only("torch")


def test_a_weight_whose_gradient_has_no_storage(lowering):
    import torch

    class Signed(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape[-1:], "ones")

        def call(self, x):
            return x * torch.sgn(self.w.value)

    models = [keras.Sequential([small_model(), Signed()]) for _ in range(2)]
    for model, library in zip(models, (ox, keras.optimizers), strict=True):
        model.compile(library.AdamW(0.05, 0.5), "mse")
        fit(model)
    assert_close(models[0].weights, snapshot(models[1].weights))
    assert models[0].optimizer.lowering == lowering


def _odd_gradients():
    import torch

    class Subclass(torch.Tensor):
        pass

    ones = keras.ops.ones(3)
    with torch.inference_mode():
        inferred = ones * 2
    return {
        "zeros that are only implied": (torch._efficientzerotensor(3, device=ones.device), 0),
        "a sign that is only implied": (torch._neg_view(ones), -1),
        "the imaginary part of a conjugate": (torch.complex(ones, ones).conj().imag, -1),
        "made in inference mode": (inferred, 2),
        "a subclass": (ones.as_subclass(Subclass), 1),
        "a parameter": (torch.nn.Parameter(ones), 1),
    }


@pytest.mark.parametrize("kind", range(6))
def test_gradients_that_are_not_plain_give_their_values(kind):
    (gradient, value), w, optimizer = list(_odd_gradients().values())[kind], variable([1, 2, 3]), ox.SGD(1, 0.5)
    optimizer.apply([gradient], [w])
    apply(optimizer, [[0, 0, 0]], [w])
    assert_close([w], [np.array([1, 2, 3]) - 1.5 * value])
    assert optimizer.lowering.startswith("native")


@pytest.mark.parametrize("victim", ["gradient", "variable"])
def test_memory_that_has_been_freed_is_an_error(victim, native):
    w, optimizer, gradient = variable([1, 2]), ox.SGD(1), keras.ops.ones(2)
    w.value.data = w.value.clone()  # NumPy's memory cannot be resized.
    optimizer.apply([gradient], [w])
    storage = (gradient if victim == "gradient" else w.value).untyped_storage()
    storage.resize_(0)
    try:
        with pytest.raises(ValueError, match="has been freed"):
            optimizer.apply([gradient], [w])
    finally:
        storage.resize_(8)
    assert int(optimizer.iterations) == 1


@pytest.mark.parametrize("name", ["SGD", "Adafactor"])
def test_a_gradient_that_is_another_variable_of_the_step_is_read_as_it_was(name, lowering):
    results = []
    for copies in (False, True):
        a, b, table = variable(np.ones((2, 2))), variable(np.zeros((2, 2))), variable(np.zeros((3, 2)))
        source = a.value.detach().clone() if copies else a.value.detach()
        rows = ox.interface.backend.rows.as_gradient(keras.ops.array([2, 0], "int64"), source, (3, 2))
        getattr(ox, name)(0.5).apply([tensor(np.full((2, 2), 4), a), source, rows], [a, b, table])
        results.append([a, b, table])
    assert_close(results[0], snapshot(results[1]))
    assert name != "SGD" or (results[0][1].numpy() == -0.5).all()


def test_variables_that_share_memory_take_the_portable_step():
    a, b, optimizer = variable([1, 2]), variable([0, 0]), ox.SGD(1)
    b.value.data = a.value.data
    apply(optimizer, [[1, 1], Sparse([0], [2])], [a, b])
    assert_close([a], [[-2, 1]])
    assert optimizer.lowering == "plain"


@pytest.mark.skipif(ON_GPU, reason="CUDA does not survive a fork.")
@needs_fork
def test_the_first_step_in_a_forked_child():
    code = """
        import os, signal, keras, numpy, torch, keras_optx as ox
        torch.set_num_threads(2)
        w, gradient, optimizer = keras.Variable(numpy.zeros(1 << 20, "float32")), torch.ones(1 << 20), ox.SGD(1, 0.5)
        optimizer.build([w])
        if (child := os.fork()) == 0:
            signal.alarm(100)
            optimizer.apply([gradient], [w])
            print(optimizer.lowering, float(w.value[-1].detach()), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert run_python(code) == "native-cpu -1.0\n"


LORA = """
    import sys, keras, numpy as np, torch, keras_optx as ox
    torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], world_size=2, rank=int(sys.argv[2]))
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], keras.distribution.list_devices())
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["tuned/kernel"] = (None, "model")
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False))
    x, results = np.random.default_rng(0).normal(size=(8, 4)).astype("float32"), []
    for library in (keras.optimizers, ox):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(8, 4), keras.layers.Dense(4, name="tuned")]
        model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
        model.layers[1].enable_lora(2)
        model.compile(library.Adam(0.1, global_clipnorm=0.5), "mse")
        model.fit(np.arange(8), x, batch_size=4, epochs=2, shuffle=False, verbose=0)
        results.append([w.numpy() for w in model.trainable_weights])
    for theirs, ours in zip(*results):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    print(abs(results[1][-1]).max() > 0.1, model.optimizer.lowering)
"""


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU or KERAS_VERSION < (3, 16), reason="It needs Keras's ModelParallel, on a CPU.")
def test_lora_on_a_kernel_that_two_processes_share(tmp_path):
    world = {"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [Process(LORA, tmp_path / "meeting", rank, RANK=rank, **world) for rank in range(2)]
    assert [process.finish().splitlines()[-1] for process in processes] == ["True native-cpu"] * 2
