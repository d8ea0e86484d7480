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


def test_rollback_undoes_a_bad_batch_and_a_warning_names_what_it_spoils():
    x, y = small_data()
    spoiled = np.concatenate([x[:8], x[:8] * np.nan, x[8:]]), np.concatenate([y[:8], y])
    train((clean := make())[0], x, y)
    train((guarded := make())[0], *spoiled, rollback := ox.callbacks.Rollback())
    assert rollback.count == 1
    assert_same_bits(state(*guarded), state(*clean))
    with pytest.warns(UserWarning, match=r"not finite in .*BatchNorm1d\.running_mean") as warned:
        train(make()[0], *spoiled)
    assert not any("mask" in str(warning.message) for warning in warned)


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
