"""Models that hold PyTorch's own modules, whose buffers are no variables of Keras's."""

import copy

import keras
import numpy as np
import pytest
from helpers import assert_same_bits, no_warning, small_data, snapshot

import keras_optx as ox

pytestmark = pytest.mark.only("torch")


def make():
    import torch
    from torch import nn

    class Odd(nn.Module):
        """It has a sparse buffer, a mask, another that grows with the batch, and a count that it replaces."""

        def __init__(self):
            super().__init__()
            self.register_buffer("graph", torch.eye(3).to_sparse())
            self.register_buffer("mask", torch.tensor([0, -np.inf]))
            self.register_buffer("cache", torch.zeros(0))
            self.register_buffer("count", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            self.cache, self.count = torch.full((len(x),), -np.inf), self.count + self.training
            return x

    keras.utils.set_random_seed(0)
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Tanh(), nn.BatchNorm1d(3), Odd(), nn.Linear(3, 1))
    model = keras.Sequential([keras.Input((4,)), keras.layers.TorchModuleWrapper(module, output_shape=(None, 1))])
    model.compile(ox.Adam(0.01, guards=[ox.guards.SkipNonFinite()]), "mse")
    return model, module


def state(model, module):
    kept = [x.numpy().copy() for name, x in module.named_buffers() if not name.endswith(("graph", "cache"))]
    return [*snapshot(model.weights), *kept]


def train(model, x, y, *callbacks):
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=list(callbacks))


@pytest.mark.filterwarnings("ignore:The suggestion is doubtful")
def test_the_finder_leaves_them_as_they_were():
    model, module = make()
    before = state(model, module)
    ox.find_learning_rate(model, *small_data(), steps=10, end=0.1, verbose=0)
    assert_same_bits(state(model, module), before)


@pytest.mark.parametrize("position", [0, 8])
def test_a_guard_undoes_a_bad_batch(position):
    x, y = small_data()
    spoiled = np.insert(x, position, x[:8] * np.nan, 0), np.insert(y, position, y[:8], 0)
    train((clean := make())[0], x, y)
    train((guarded := make())[0], *spoiled)
    assert_same_bits(state(*guarded), state(*clean))


def test_a_large_buffer_is_protected_however_it_is_written():
    import torch

    class Codebooks(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
            for name in ("by_data", "later"):
                self.register_buffer(name, torch.zeros(5000, 4))

        def forward(self, x):
            if self.training and not x.is_meta:
                self.calls += 1
                self.by_data.data.add_(x.mean(0))
                self.later.add_(x.mean(0)) if self.calls > 1 else None
            return x

    wrapped = keras.layers.TorchModuleWrapper(module := Codebooks(), output_shape=(None, 4))
    model = keras.Sequential([keras.Input((4,)), wrapped, keras.layers.Dense(1)])
    model.compile(ox.SGD(guards=[ox.guards.SkipNonFinite()]), "mse")
    x, y = small_data()
    x[-1] = np.nan
    train(model, x, y)
    np.testing.assert_allclose(module.by_data[0], x[:8].mean(0) + x[8:16].mean(0), atol=1e-6)
    np.testing.assert_allclose(module.later[0], x[8:16].mean(0), atol=1e-6)


def test_update_batch_norm_takes_a_last_batch_of_one_example():
    (model, module), (x, _) = make(), small_data(33)
    ox.update_batch_norm(model, x, batch_size=32)
    np.testing.assert_allclose(module[0].running_mean, x.mean(0), atol=1e-6)
    np.testing.assert_allclose(module[0].running_var, x.var(0, ddof=1), rtol=0.01)


def test_update_batch_norm_matches_update_bn():
    import torch

    (model, module), (x, _) = make(), small_data()
    torch.optim.swa_utils.update_bn(torch.tensor(x).split(8), peer := copy.deepcopy(module))
    module[0].running_mean.fill_(np.nan)
    ox.update_batch_norm(model, x, batch_size=8)
    for ours, theirs in ((module[i], peer[i]) for i in (0, 3)):
        torch.testing.assert_close([ours.running_mean, ours.running_var], [theirs.running_mean, theirs.running_var])
        assert (ours.momentum, ours.num_batches_tracked) == (0.1, 0)


def test_a_checkpoint_holds_the_dense_ones(tmp_path):
    data = small_data()
    train((first := make())[0], *data, ox.callbacks.Checkpoint(tmp_path))
    (again := make())[1][4].cache = first[1][4].cache  # The shapes have to match.
    with pytest.warns(UserWarning, match="only loads it"):
        train(again[0], *data, ox.callbacks.Checkpoint(tmp_path))
    assert_same_bits(state(*again), state(*first))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_is_lazy_or_a_warning_says_what_it_needs(sparse):
    from torch import nn

    wrapped = keras.layers.TorchModuleWrapper(table := nn.Embedding(3, 1, sparse=sparse), output_shape=(None, 1))
    model = keras.Sequential([keras.Input((), dtype="int32"), wrapped])
    model.compile(ox.LazyAdam(0.1), "mse")
    with no_warning("lazy") if sparse else pytest.warns(UserWarning, match="`sparse=True`"):
        model.train_on_batch(np.array([0]), np.full((1, 1), 9.0))
    before = table.weight[0].item()
    model.train_on_batch(np.array([1]), np.full((1, 1), 9.0))
    assert (table.weight[0].item() == before) == sparse
