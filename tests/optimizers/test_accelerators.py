"""What GPUs and TPUs do by default, emulated on a CPU: rounded products, failing decompositions, and no float64."""

import sys
import types

import numpy as np
import pytest
from forks import run_python
from helpers import BACKEND, ON_GPU, apply, no_warning, small_model, snapshot, variable

import keras_optx as ox
from keras_optx import stacks
from keras_optx.interface import backend
from keras_optx.interface.linalg import LinearAlgebra
from keras_optx.lowering import rounding


@pytest.fixture(params=["tf32", "bf16"])
def rounded_products(request, monkeypatch):
    """Rounds the factors of float32 products, as a device does unless JAX has asked it for more precision."""
    framework, precision = sys.modules[BACKEND], request.param
    if BACKEND == "torch":
        framework.set_float32_matmul_precision({"tf32": "high", "bf16": "medium"}[precision])
        request.addfinalizer(lambda: framework.set_float32_matmul_precision("highest"))
    if ON_GPU:
        return
    if BACKEND == "tensorflow":
        listed = framework.config.list_logical_devices
        tpus = ["TPU:0"] if precision == "bf16" else []
        monkeypatch.setattr(framework.config, "list_logical_devices", lambda *kind: tpus if kind else listed())
        monkeypatch.setattr(type(backend.linalg), "cuda_generations", lambda self: [9])
    multiply, dropped = type(backend.linalg).product, {"tf32": 13, "bf16": 16}[precision]

    def product(self, a, b, *arguments, **keywords):
        is_asked = BACKEND == "jax" and framework.config.jax_default_matmul_precision == "highest"
        if backend.dtype_of(a) == "float32" and not is_asked:
            a, b = rounding.nearest(a, dropped), rounding.nearest(b, dropped)
        return multiply(self, a, b, *arguments, **keywords)

    monkeypatch.setattr(type(backend.linalg), "product", product)
    monkeypatch.setattr(type(backend.linalg), "quadratic", LinearAlgebra.quadratic)


def ill_conditioned(count, rows, columns, smallest=1e-3, seed=0):
    """Matrices whose singular values fall evenly in the logarithm."""
    random = np.random.default_rng(seed)
    left, right = (np.linalg.qr(random.normal(size=(count, side, rows)))[0] for side in (rows, columns))
    return (left * np.geomspace(1, smallest, rows) @ right.transpose(0, 2, 1)).astype("float32")


def test_a_product_keeps_its_digits_unless_it_is_told_that_it_need_not(rounded_products):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 256, 256)).astype("float32")
    expected = a.astype("float64") @ b.transpose(0, 2, 1)

    def error(**exact):
        given = (backend.constant(x, "float32") for x in (a, b))
        product = backend.on_host(stacks.product(*given, transpose_b=True, **exact))
        return np.linalg.norm(product - expected) / np.linalg.norm(expected)

    assert error() < 2e-5 < 1e-4 < error(exact=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("options", "largest"),
    [({"polar_express": True}, 1.3), ({"polar_express": True, "ns_steps": 4}, 1.3), ({}, 1.2)],
    ids=["five steps", "as recommended", "Keras's coefficients"],
)
def test_muons_step_stays_nearly_orthogonal(options, largest, rounded_products):
    gradients = ill_conditioned(24, 16, 256)
    weights = [variable(np.zeros(g.shape)) for g in gradients]
    apply(ox.Muon(1.0, rms_rate=None, **options), gradients, weights)
    sizes = np.linalg.norm(snapshot(weights), 2, axis=(1, 2))
    assert sizes.min() > 0.7 and sizes.max() < largest + 0.05


def inverse_fourth_root(gram):
    values, vectors = np.linalg.eigh(gram)
    return vectors * (np.maximum(values / values[-1], 0) + 1e-6) ** -0.25 @ vectors.T


def test_shampoo_whitens_the_weak_directions_too(rounded_products):
    (g,) = ill_conditioned(1, 24, 24, smallest=1e-2).astype("float64")
    w = variable(np.zeros(g.shape))
    apply(ox.Shampoo(1.0), [g], [w])
    expected = -inverse_fourth_root(g @ g.T) @ g @ inverse_fourth_root(g.T @ g)
    np.testing.assert_allclose(w.numpy() / np.linalg.norm(w.numpy()), expected / np.linalg.norm(expected), atol=1e-4)


def test_soap_finds_a_steady_gradient_diagonal_in_its_basis(rounded_products):
    """Adam then takes a whole step along each pair of singular vectors, and none between them."""
    (g,) = ill_conditioned(1, 24, 24, smallest=0.05).astype("float64")
    w, optimizer = variable(np.zeros(g.shape)), ox.SOAP(1.0, epsilon=1e-4, weight_decay=0, precondition_frequency=1)
    for _ in range(3):
        apply(optimizer, [g], [w])
    left, _, right = np.linalg.svd(g)
    np.testing.assert_allclose(left.T @ w.numpy() @ right.T, -2 * np.eye(24), atol=0.05)


def trained_in_one_bucket(make):
    """The middle matrix's gradients have a row and a column of zeros, so its Gram matrices do too."""
    gradients = np.random.default_rng(0).normal(size=(4, 3, 4, 4))
    gradients[:, 1, 0] = gradients[:, 1, :, 0] = 0
    weights, optimizer = [variable(np.zeros((4, 4))) for _ in range(3)], make(0.1, precondition_frequency=2)
    for step in gradients:
        apply(optimizer, step, weights)
    return snapshot(weights)


def fail_on_low_rank(monkeypatch, dtypes):
    framework = sys.modules[BACKEND]
    linalg = framework.numpy.linalg if BACKEND == "jax" else framework.linalg
    eigh = linalg.eigh

    def failing(x):
        fails = (x[..., :1, :1] == 0) & (backend.dtype_of(x) in dtypes)
        if BACKEND == "jax":
            values, vectors = eigh(x)
            return values, framework.numpy.where(fails, np.nan, vectors)
        if np.any(backend.on_host(fails)):
            raise getattr(linalg, "LinAlgError", RuntimeError)("The algorithm failed to converge.")
        return eigh(x)

    monkeypatch.setattr(linalg, "eigh", failing)


@pytest.mark.only("torch", "tensorflow")
def test_a_decomposition_that_would_fail_in_float32_is_taken_in_float64(monkeypatch):
    expected = trained_in_one_bucket(ox.Shampoo)
    fail_on_low_rank(monkeypatch, ["float32"])
    monkeypatch.setattr(type(backend), "is_cpu_only", lambda self: False)
    with no_warning("decompose"):
        np.testing.assert_allclose(trained_in_one_bucket(ox.Shampoo), expected, atol=2e-3)


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("make", [ox.Shampoo, ox.SOAP])
def test_a_decomposition_that_keeps_failing_stops_no_matrix(make, monkeypatch, recwarn):
    expected = trained_in_one_bucket(make)
    fail_on_low_rank(monkeypatch, ["float32", "float64"])
    first, failed, last = trained_in_one_bucket(make)
    np.testing.assert_allclose([first, last], expected[::2], atol=2e-3)
    assert np.isfinite(failed).all() and np.abs(failed).max() > 0.01
    assert BACKEND == "jax" or any("could not decompose a matrix of 4 x 4" in str(w.message) for w in recwarn)


@pytest.mark.only("tensorflow")
def test_on_a_gpu_an_optimizer_that_decomposes_stays_out_of_xla_or_warns(monkeypatch):
    import tensorflow as tf

    def compiled(optimizer, **arguments):
        model = small_model()
        model.compile(optimizer, "mse", **arguments)
        return model

    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda *_: [tf.config.PhysicalDevice("/gpu:0", "GPU")])
        assert compiled(ox.Adam()).jit_compile and compiled(ox.Muon()).jit_compile
        assert compiled(ox.SOAP(), jit_compile=True).jit_compile
        assert not compiled(ox.SOAP()).jit_compile
        assert not compiled(ox.LossScaleOptimizer(ox.SWA(ox.Shampoo(), 1)), jit_compile="auto").jit_compile
    monkeypatch.setattr(type(backend), "is_cpu_only", lambda self: False)
    with pytest.warns(UserWarning, match="compiled for a GPU.*`jit_compile=False`"):
        tf.function(stacks.eigh, jit_compile=True).get_concrete_function(tf.zeros((1, 256, 256)))


@pytest.mark.only("tensorflow", "torch")
@pytest.mark.slow
def test_a_device_without_float64_is_given_none():
    code = """
        import sys, keras, numpy as np
        framework = sys.modules[keras.config.backend()]
        if framework.__name__ == "torch":
            framework.xpu.is_available = lambda: True
        else:
            listed = framework.config.list_physical_devices
            framework.config.list_physical_devices = lambda *kind: ["XPU:0"] if kind == ("XPU",) else listed(*kind)
        import keras_optx as ox

        def trained(cls):
            w, optimizer = keras.Variable(np.ones(3, "float32")), cls(0.1, global_clipnorm=1.0, use_ema=True)
            for step in range(3):
                optimizer.apply([keras.ops.array([1.0, 2.0 - step, 3.0])], [w])
            return w.numpy(), optimizer

        for mode in ("portable", "native"):
            ox.set_lowering(mode)
            weights, optimizer = trained(ox.Adam)
            np.testing.assert_allclose(weights, trained(keras.optimizers.Adam)[0], rtol=1e-5)
            print(optimizer.lowering.startswith("native"), "float64" in {v.dtype for v in optimizer.variables})
    """
    assert run_python(code) == "False False\nTrue False\n"


@pytest.mark.only("jax", "tensorflow")
def test_a_rocm_card_is_not_taken_for_a_generation_of_cuda(monkeypatch):
    framework = sys.modules[BACKEND]
    if BACKEND == "jax":
        client = types.SimpleNamespace(platform_version="PJRT C API\nrocm 60400")
        card = types.SimpleNamespace(compute_capability="906", client=client)
        monkeypatch.setattr(framework, "local_devices", lambda: [card])
    else:
        monkeypatch.setattr(framework.test, "is_built_with_cuda", lambda: False)
        monkeypatch.setattr(framework.config, "get_visible_devices", lambda kind: ["GPU:0"])
        monkeypatch.setattr(
            framework.config.experimental, "get_device_details", lambda _: {"compute_capability": (9, 0)}
        )
    assert backend.linalg.cuda_generations() == []
