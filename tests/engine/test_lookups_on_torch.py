"""Whatever PyTorch code meets a table's gradient, it finds stock Keras's."""

import copy
import pickle

import keras
import numpy as np
import pytest
from forks import on_two_processes
from helpers import BACKEND, assert_close, needs_processes, no_warning, snapshot
from keras import layers, ops
from test_lookups import IDS, TARGETS, by_hand, fitted, make_model, summary_of

import keras_optx as ox

pytestmark = pytest.mark.only("torch")
if BACKEND == "torch":
    import torch


class OwnStep(keras.Model):
    def between(self, table):
        pass

    def train_step(self, data):
        self.zero_grad()
        self.compute_loss(y=data[1], y_pred=self.run(data[0])).backward()
        self.between(self.weights[0].value)
        self.optimizer.apply([w.value.grad for w in self.trainable_weights], self.trainable_weights)
        return {}

    def run(self, x):
        return self(x)


class Scoped(OwnStep):
    def run(self, x):
        with ox.sparse_gradients(self):
            return self(x)


class Penalized(keras.Model):
    is_differentiated = True

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        loss = ops.mean(ops.square(y - y_pred))
        if not loss.requires_grad:  # Keras builds without gradients.
            return loss
        arguments = {"create_graph": self.is_differentiated, "retain_graph": True}
        return loss + torch.autograd.grad(loss, self.weights[0].value, **arguments)[0].clamp(-1, 1).square().sum()


class Mapped(layers.Embedding):
    def call(self, ids):
        take = super().call
        return ops.vectorized_map(lambda i: take(i) + take(ops.ones(1, "int32")), ids)


class Recomputed(layers.Embedding):
    def call(self, ids):
        return keras.remat(super().call)(ids) + super().call(ids).mul_(2)


def _hooked(model_class, register):
    model = make_model(model_class=model_class)
    register(model.weights[0].value)
    return model


def _clamp(table):
    table.grad.clamp_(-0.01, 0.01)


def _changing(change):
    return make_model(model_class=type("Changing", (OwnStep,), {"between": staticmethod(change)}))


MODELS = {
    "hook": lambda: _hooked(keras.Model, lambda w: w.register_hook(lambda g: g.clamp(-0.01, 0.01))),
    "hook in the scope": lambda: _hooked(Scoped, lambda w: w.register_hook(lambda g: g.clamp(-0.01, 0.01))),
    "hook after accumulating": lambda: _hooked(Scoped, lambda w: w.register_post_accumulate_grad_hook(_clamp)),
    "clip": lambda: _changing(lambda w: torch.nn.utils.clip_grad_norm_([w], 0.01, foreach=True)),
    "data": lambda: _changing(lambda w: w.grad.data.mul_(2)),
    "numpy": lambda: _changing(lambda w: w.grad.cpu().numpy().fill(0.1)),
    "assignment": lambda: _changing(lambda w: w.grad.__setitem__(19, 1.0)),
    "penalty": lambda: make_model(model_class=Penalized),
    "gradient in the loss": lambda: make_model(model_class=type("Plain", (Penalized,), {"is_differentiated": False})),
    "vmap": lambda: make_model(Mapped),
    "remat": lambda: make_model(Recomputed),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_with_a_stock_optimizer(name):
    ours, theirs = (fitted(library.SGD(0.1, 0.9), MODELS[name]()) for library in (ox, keras.optimizers))
    assert_close(ours.weights, snapshot(theirs.weights))


@pytest.mark.parametrize(
    "read",
    [
        lambda g: g.cpu().numpy(),
        lambda g: g.norm().item(),
        lambda g: ops.convert_to_numpy(ops.max(ops.abs(g))),
        lambda g: torch.cat([g.view(-1), g[1]]).tolist(),
        lambda g: pickle.loads(pickle.dumps(copy.deepcopy(g))).tolist(),
    ],
)
def test_what_is_left_in_grad_is_dense(read):
    ours, theirs = (fitted(library.SGD(0.1)) for library in (ox, keras.optimizers))
    assert "Sparse gradient" in summary_of(ours)
    np.testing.assert_allclose(*(read(model.weights[0].value.grad) for model in (ours, theirs)), atol=1e-6)


@pytest.mark.parametrize(("model_class", "is_sparse"), [(OwnStep, False), (Scoped, True)])
def test_a_step_of_ones_own_is_lazy_and_sees_a_sparse_tensor_only_if_it_asks(model_class, is_sparse):
    with no_warning("dense"):
        model = fitted(ox.SGD(0.1, 0.9, lazy=True), make_model(model_class=model_class))
    assert_close(model.weights, by_hand())
    assert model.weights[0].value.grad.is_sparse == is_sparse


def test_rows_are_safe_from_a_gradient_that_shares_their_memory():
    class Offset(layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight((12,), "zeros")

        def call(self, x):
            return ops.sum(ops.tanh(x + ops.reshape(self.offset, (4, 3, 1))), 1)

    class Scaling(OwnStep):
        def between(self, table):
            self.weights[1].value.grad.mul_(3)

    def model():
        ids = keras.Input(batch_shape=(4, 3), dtype="int32")
        return Scaling(ids, Offset()(layers.Embedding(20, 1, "ones")(ids)))

    ours, theirs = (fitted(library.SGD(0.1), model()) for library in (ox, keras.optimizers))
    assert_close(ours.weights, snapshot(theirs.weights))
    assert "Sparse gradient" in summary_of(ours)


def test_without_a_private_part_of_pytorchs_the_lookup_is_its_own(monkeypatch):
    from keras_optx.frameworks.torch import lookups

    monkeypatch.delattr(torch._C._functorch, "is_legacy_batchedtensor")
    monkeypatch.setattr(lookups, "FOR_ROWS", type(lookups.FOR_ROWS)("sparse gradients", **lookups.FOR_ROWS.paths))
    ours, theirs = (fitted(library.SGD(0.1)) for library in (ox, keras.optimizers))
    assert_close(ours.weights, snapshot(theirs.weights))
    assert "Sparse gradient" not in summary_of(ours)


def test_other_transformations_in_the_scope():
    layer, ids = layers.Embedding(3, 1, "ones"), torch.tensor([0, 0, 2])
    layer.build()
    table = layer.embeddings.value
    with ox.sparse_gradients(layer):
        (rows,) = torch.autograd.grad(layer(ids)[:, 0], table, keras.ops.eye(3), is_grads_batched=True)
        assert rows[..., 0].tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 1]]
        assert torch.func.grad(lambda x: (layer(ids) * x).sum())(torch.tensor(1.0)) == 3


# The rest runs on two processes.


def in_halves(model, rank):
    for start in range(2 * rank, 12, 4):
        model.train_on_batch(IDS[start : start + 2], TARGETS[start : start + 2])
    return model


class Branches(keras.Model):
    """Its output is the sum over the parts that are `used`."""

    def __init__(self, heads=2):
        super().__init__()
        starts = [keras.initializers.RandomNormal(0, 0.5, seed) for seed in range(5)]
        self.tables = [layers.Embedding(20, 2, start) for start in starts[:3]]
        self.heads = [layers.Dense(1, kernel_initializer=start) for start in starts[3 : 3 + heads]]
        self.used = {"tables": [0, 1, 2], "heads": range(heads), "tied": []}
        self(IDS)

    def call(self, ids):
        x = ops.ones((len(ids), 2)) + sum(ops.mean(self.tables[i](ids), 1) for i in self.used["tables"])
        x += sum(ops.mean(self.tables[i].embeddings) for i in self.used["tied"])
        return sum(self.heads[i](x) for i in self.used["heads"]) if self.heads else ops.sum(x, 1, True)


class TwoOptimizers(Branches):
    def train_step(self, data):
        self.zero_grad()
        with ox.sparse_gradients(self):
            self.compute_loss(y=data[1], y_pred=self.ddp_model(data[0])).backward()
        for optimizer, weights in ((self.optimizer, self.weights[:3]), (self.second, self.weights[3:])):
            optimizer.apply([w.value.grad for w in weights], weights)
        return {}


def _on_two_processes(code, folder):
    first, second = on_two_processes("\n    import test_lookups_on_torch as t" + code, folder)
    assert first.splitlines()[-1] == second.splitlines()[-1]


@pytest.mark.slow
@needs_processes
def test_two_processes_exchange_rows_and_then_train_with_a_stock_optimizer(tmp_path):
    code = """
    model = t.make_model()
    model.compile(keras.optimizers.LossScaleOptimizer(ox.SGD(0.1, 0.9, lazy=True), 8.0), "mse")
    model.evaluate(t.IDS, t.TARGETS, verbose=0)
    t.assert_close(t.in_halves(model, rank).weights, t.by_hand())
    assert "Sparse gradient" in t.summary_of(model)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    print([w.sum() for w in t.in_halves(model, rank).get_weights()])
    """
    _on_two_processes(code, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.slow
@needs_processes
def test_two_processes_that_use_different_variables_at_random(tmp_path):
    code = """
    def trained(optimizer, seed):
        model, random = t.Branches(heads=seed % 2 * 2), np.random.default_rng([seed, rank])
        model.compile(optimizer, "mse")
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        object.__setattr__(model, "ddp_model", parallel)
        for step in range(6):
            counts = {"tables": random.integers(1 - seed % 2, 4), "tied": int(random.random() < 0.2)}
            model.used = {name: random.permutation(3)[:count].tolist() for name, count in counts.items()}
            model.used["heads"] = [random.integers(2)]
            batch = random.integers(12, size=random.integers(1, 5))
            model.train_on_batch(t.IDS[batch], t.TARGETS[batch])
        return model

    for seed in range(4):
        ours = trained(ox.SGD(0.05, lazy=True), seed)  # Plain SGD moves no other row anyway.
        t.assert_close(ours.weights, t.snapshot(trained(keras.optimizers.SGD(0.05), seed).weights))
        assert "Sparse gradient" in t.summary_of(ours)
    print([w.sum() for w in ours.get_weights()], flush=True)

    model = t.Branches()
    model.compile(ox.SGD(0.1, lazy=True), "mse")
    model.used["heads"], before = [rank], t.snapshot(model.weights)
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        model.train_on_batch(t.IDS, t.TARGETS)
    t.assert_close(model.weights, before, 0)
    """
    _on_two_processes(code, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.slow
@needs_processes
def test_two_processes_with_code_of_ones_own(tmp_path):
    code = """
    def with_two_optimizers(library, **arguments):
        model = t.TwoOptimizers()
        model.compile(library.SGD(0.1, **arguments), "mse")
        model.second = library.SGD(0.05)
        return t.in_halves(model, rank)

    expected = t.snapshot(with_two_optimizers(keras.optimizers).weights)
    t.assert_close(with_two_optimizers(ox).weights, expected)
    with t.no_warning("dense"):
        t.assert_close(with_two_optimizers(ox, lazy=True).weights, expected)

    def summing(calls, bucket):
        calls.append(bucket.buffer().numel())
        return torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])

    def with_a_hook(optimizer):
        model, calls = t.make_model(), []
        model.compile(optimizer, "mse")
        hooking = keras.callbacks.Callback()
        hooking.on_train_begin = lambda _: model.ddp_model.register_comm_hook(calls, summing)
        model.fit(t.IDS[rank::2], t.TARGETS[rank::2], batch_size=2, shuffle=False, verbose=0, callbacks=[hooking])
        return model, calls

    (ours, calls), (theirs, their_calls) = with_a_hook(ox.SGD(0.01)), with_a_hook(keras.optimizers.SGD(0.01))
    t.assert_close(ours.weights, t.snapshot(theirs.weights))
    assert calls == their_calls == [85] * 3
    assert with_a_hook(ox.SGD(0.01, lazy=True))[1] == [5] * 3

    def in_a_loop(optimizer):
        model = t.make_model()
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for start in range(2 * rank, 12, 4):
            model.zero_grad()
            with ox.sparse_gradients(model):
                y = parallel(t.IDS[start : start + 2])
            keras.losses.MeanSquaredError()(t.TARGETS[start : start + 2], y).backward()
            optimizer.apply([v.value.grad for v in model.trainable_weights], model.trainable_weights)
        return model

    t.assert_close(in_a_loop(ox.SGD(0.1)).weights, t.snapshot(t.fitted(keras.optimizers.SGD(0.1)).weights))

    model = t.Branches()
    model.heads[0].trainable = False
    model.compile(ox.SGD(0.1), "mse")
    unfreeze = ox.callbacks.Unfreeze(model.heads[0], epoch=1)
    model.fit(t.IDS[rank::2], t.TARGETS[rank::2], epochs=2, verbose=0, callbacks=[unfreeze])
    assert model.heads[0].bias.numpy() != 0
    print([w.sum() for w in model.get_weights()])
    """
    _on_two_processes(code, tmp_path)
