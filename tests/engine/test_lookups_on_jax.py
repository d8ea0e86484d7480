"""Whatever JAX does to a lookup, the numbers are stock Keras's."""

import gc

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, snapshot
from keras import layers, ops

import keras_optx as ox
from keras_optx.interface import Rows, backend

pytestmark = pytest.mark.only("jax")
if BACKEND == "jax":
    import jax
    import jax.numpy as jnp

IDS = np.array([[1, 4], [1, -1], [0, 2]])


def table_of(*shape, start="ones"):
    layer = layers.Embedding(*shape, start)
    layer.build()
    return layer


def look_up(layer, table, ids):
    return layer.stateless_call([table], [], ids)[0]


def test_derivatives_of_any_order():
    layer, w = table_of(2, 1), jnp.ones((2, 1))

    def loss(w):
        return jnp.sum(look_up(layer, w, jnp.array([0])) ** 2)

    with ox.sparse_gradients(layer):
        assert jax.grad(lambda w: loss(w) + jnp.sum(jax.grad(loss)(w) ** 2))(w)[0] == 10
        assert jax.grad(lambda w: loss(w - 0.25 * jax.grad(loss)(w)))(w)[0] == 0.5
        assert jax.jvp(jax.grad(loss), (w,), (w,))[1][0] == 2
        assert jax.jacfwd(loss)(w)[0] == jax.jacrev(loss)(w)[0] == jax.hessian(loss)(w)[0, 0, 0, 0] == 2


# Each makes a new function from a table and one example's ids to a number.
TRANSFORMS = {
    "grad": lambda f: lambda w, i: jnp.sum(jnp.sin(jax.grad(f)(w, i))),
    "jvp": lambda f: lambda w, i: jax.jvp(lambda w: f(w, i), (w,), (jnp.cos(w),))[1],
    "vmap over ids": lambda f: lambda w, i: jnp.mean(jax.vmap(f, (None, 0))(w, (i + IDS) % 5)),
    "vmap over tables": lambda f: lambda w, i: jnp.mean(jax.vmap(f, (0, None))(jnp.stack([w, w * w]), i)),
    "remat": lambda f: jax.checkpoint(f),
    "scan": lambda f: lambda w, i: jax.lax.scan(lambda c, j: (c + f(w, (i + j) % 5), None), 0.0, IDS[:2])[0],
    "cond": lambda f: lambda w, i: jax.lax.cond(i[0] % 2 == 1, f, lambda w, i: 0.5 * f(w, i[::-1]), w, i),
    "jit": lambda f: jax.jit(f),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(24))
def test_transformations_nested_at_random(seed):
    random = np.random.default_rng(seed)
    names, beside = random.choice(list(TRANSFORMS), 1 + seed % 3), random.random(3) < 0.6
    layer, ids = table_of(5, 2, start=keras.initializers.RandomNormal(0, 0.5, seed)), jnp.array(IDS[seed % 3])

    def stepped(optimizer):
        def of_rows(w, i):
            return jnp.sum(jnp.tanh(look_up(layer, w, i) + look_up(layer, w, jnp.zeros(2, int))) ** 2)

        def around(inner, has_lookups):
            return lambda w, i: inner(w, i) + (of_rows(w, i) * of_rows(w, i[::-1]) if has_lookups else 0)

        loss = of_rows
        for name, has_lookups in zip(names, beside, strict=False):
            loss = around(TRANSFORMS[name](loss), has_lookups)

        def step(state, weights):
            return optimizer.stateless_apply(state, [jax.grad(loss)(weights[0], ids)], weights)[0][0]

        optimizer.build(layer.weights)
        return jax.jit(step)([v.value for v in optimizer.variables], [layer.embeddings.value])

    expected = stepped(keras.optimizers.SGD(1.0))
    with ox.sparse_gradients(layer):
        np.testing.assert_allclose(stepped(ox.SGD(1.0)), expected, rtol=1e-4, atol=1e-5, err_msg=str(names))


def test_a_lookup_that_the_loss_does_not_use_leaves_the_rows():
    layer = table_of(5, 1)

    def loss(w):
        look_up(layer, w, jnp.array([4]))
        return jnp.sum(look_up(layer, w, jnp.array([1])) * jax.lax.stop_gradient(look_up(layer, w, jnp.array([2]))))

    with ox.sparse_gradients(layer):
        rows = backend.gradients.standardized(jax.grad(loss)(layer.embeddings.value), (5, 1), "float32", "table")
    assert type(rows) is Rows
    assert rows.indices.tolist() == [1]


def test_eager_steps_keep_no_table():
    layer, optimizer = table_of(77, 3), ox.SGD(lazy=True)
    with ox.sparse_gradients(layer):
        for _ in range(4):
            optimizer.minimize(lambda: ops.sum(layer(IDS) * layer(IDS)), layer.weights)
    gc.collect()
    assert sum(array.shape == (77, 3) for array in jax.live_arrays()) == 1


class Shared(layers.Embedding):
    def call(self, ids):
        take = super().call
        return ops.vectorized_map(lambda i: take(i) + take(ops.zeros_like(IDS[0])), ids)


class Penalized(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        def loss(weights):
            return ops.mean(ops.square(self.stateless_call(weights, [], x)[0] - y))

        weights = [w.value for w in self.trainable_weights]
        return loss(weights) + sum(ops.sum(g * g) for g in jax.grad(loss)(weights))


@pytest.mark.parametrize("case", ["vectorized_map", "penalty", "sparse ids"])
def test_in_fit(case):
    from scipy import sparse

    def fitted(library):
        table = (Shared if case == "vectorized_map" else layers.Embedding)(5, 1, "ones")
        model = (Penalized if case == "penalty" else keras.Sequential)([keras.Input((2,), dtype="int32"), table])
        model.compile(library.SGD(0.1), "mse")
        model.fit(sparse.csr_matrix(IDS % 5) if case == "sparse ids" else IDS, np.zeros((3, 2, 1)), verbose=0)
        return model.weights

    assert_close(fitted(ox), snapshot(fitted(keras.optimizers)))
