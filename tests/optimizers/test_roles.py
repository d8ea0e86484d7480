"""What each variable is for, and the matrices that follow from it."""

import json
import pickle

import keras
import numpy as np
import pytest
from helpers import KERAS_VERSION, TESTS, apply, assert_close, assert_same_bits, snapshot, summary_of, variable
from keras import layers

import keras_optx as ox

SAVED = TESTS / "saved"
IMAGES = np.random.default_rng(0).normal(size=(8, 5, 5, 12)).astype("float32")


def around(layer, *shape):
    """It is no head, and its model is compiled."""
    inputs = keras.Input(shape, dtype="int32" if isinstance(layer, layers.Embedding) else "float32")
    x = layer(inputs, inputs) if isinstance(layer, layers.MultiHeadAttention) else layer(inputs)
    return keras.Model(inputs, layers.Dense(1, name="end")(x))


def built(optimizer, model):
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    return optimizer


def with_lora(layer, *shape):
    model = around(layer, *shape)
    layer.enable_lora(2)
    return model


def described(model):
    optimizer = built(ox.Muon(flatten=True), model)
    return [
        f"{optimizer.role_of(v).kind} {optimizer.describe_rule(v).partition(', as ')[2]}".strip()
        for v in model.trainable_variables
    ]


LAYERS = {
    "dense": (lambda: around(layers.Dense(5), 3), ["matrix 3 x 5", "bias"]),
    "narrow convolution": (lambda: around(layers.Conv2D(3, 3), 4, 4, 64), ["matrix 576 x 3", "bias"]),
    "transposed": (lambda: around(layers.Conv2DTranspose(4, 3), 4, 4, 50), ["matrix 36 x 50", "bias"]),
    "depthwise": (lambda: around(layers.DepthwiseConv2D(3, depth_multiplier=2), 4, 4, 6), ["other", "bias"]),
    "a group a channel": (lambda: around(layers.Conv2D(6, 3, groups=6), 4, 4, 6), ["other", "bias"]),
    "separable": (lambda: around(layers.SeparableConv1D(4, 3), 4, 6), ["other", "matrix 6 x 4", "bias"]),
    "gru": (lambda: around(layers.GRU(4), 2, 3), ["matrix 3 x 12", "matrix 4 x 12", "bias"]),
    "conv lstm": (lambda: around(layers.ConvLSTM1D(2, 3), 2, 5, 9), ["matrix 27 x 8", "matrix 6 x 8", "bias"]),
    "attention": (
        lambda: around(layers.MultiHeadAttention(8, 3), 2, 2),
        [*["matrix 2 x 24", "bias"] * 3, "matrix 24 x 2", "bias"],
    ),
    "gemma": (lambda: around(layers.EinsumDense("btd,ndh->btnh", (2, 8, 4)), 2, 32), ["matrix 32 x 32"]),
    "experts": (lambda: around(layers.EinsumDense("bed,edh->beh", (4, 32)), 4, 16), ["matrix 4 of 16 x 32"]),
    "elementwise": (lambda: around(layers.EinsumDense("bed,ed->bed", (4, 6)), 4, 6), ["other"]),
    "table": (lambda: around(layers.Embedding(9, 4), 3), ["embedding"]),
    "norm": (lambda: around(layers.LayerNormalization(axis=(1, 2)), 3, 4), ["norm", "norm"]),
    "prelu": (lambda: around(layers.PReLU(), 3, 4), ["other"]),
    "lora": (lambda: with_lora(layers.Conv1D(5, 3), 4, 6), ["bias", "matrix 18 x 2", "matrix 2 x 5"]),
    "lora table": (lambda: with_lora(layers.Embedding(9, 4), 3), ["embedding", "embedding"]),
}


@pytest.mark.once
@pytest.mark.parametrize(("make", "expected"), LAYERS.values(), ids=LAYERS)
def test_each_layer_tells_its_variables(make, expected):
    assert described(make()) == [*expected, "head", "bias"]


MODULES = {
    "linear": (lambda nn: nn.Linear(3, 5), ["matrix 5 x 3", "bias"]),
    "narrow convolution": (lambda nn: nn.Conv2d(3, 64, 7), ["matrix 64 x 147", "bias"]),
    "transposed": (lambda nn: nn.ConvTranspose2d(2, 40, 3), ["matrix 2 x 360", "bias"]),
    "depthwise": (lambda nn: nn.Conv2d(6, 12, 3, groups=6), ["other", "bias"]),
    "gru": (lambda nn: nn.GRU(3, 4), ["matrix 12 x 3", "matrix 12 x 4", "bias", "bias"]),
    "attention": (lambda nn: nn.MultiheadAttention(4, 2), ["matrix 12 x 4", "bias", "matrix 4 x 4", "bias"]),
    "tables": (lambda nn: nn.ModuleList([nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)]), ["embedding"] * 2),
    "norms": (lambda nn: nn.Sequential(nn.LayerNorm((3, 4)), nn.BatchNorm1d(3)), ["norm"] * 4),
    "prelu": (lambda nn: nn.PReLU(3), ["other"]),
}


class Holding(keras.Model):
    """Keras wraps PyTorch's modules as they are assigned."""

    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, end


@pytest.mark.only("torch")
@pytest.mark.parametrize(("make", "expected"), MODULES.values(), ids=MODULES)
def test_each_module_of_pytorch_tells_its_variables(make, expected):
    from torch import nn

    end = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 1), nn.Sigmoid())
    assert described(Holding(make(nn), end)) == [*expected, "matrix 3 x 4", "head", "bias"]


@pytest.mark.only("torch")
def test_the_biases_and_norms_of_pytorchs_modules_are_spared_the_decay():
    from torch import nn

    model = Holding(nn.LayerNorm(3), nn.Linear(3, 2))
    optimizer, before = ox.SGD(1.0, weight_decay=0.5), snapshot(model.weights)
    optimizer.exclude_from_weight_decay(ox.role("bias", "norm"))
    apply(built(optimizer, model), [np.zeros(v.shape) for v in model.weights], model.weights)
    assert_close(model.weights, [x * share for x, share in zip(before, (1, 1, 0.5, 1), strict=True)])


@pytest.mark.once
def test_heads():
    def heads(model):
        optimizer = built(ox.SGD(), model)
        return [v.path.split("/")[-2] for v in model.weights if optimizer.role_of(v).kind == "head"]

    inputs = keras.Input((4,))
    x = layers.Dense(4, name="body")(inputs)
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(2, name="nested"), layers.Softmax()])
    assert heads(keras.Model(inputs, {"a": layers.Dense(1, name="a")(x) * 2, "b": inner(x)})) == ["a", "nested"]
    assert heads(keras.Model(inputs, x + layers.Dense(4)(x))) == []
    assert heads(keras.Model(inputs, layers.LayerNormalization()(x))) == []


MAKERS = {
    "muon": lambda: ox.Muon(0.1, flatten=True, scale_mode="aspect"),
    "soap": lambda: ox.SOAP(0.1, epsilon=1e-2, precondition_frequency=2),
    "shampoo": lambda: ox.Shampoo(0.1, precondition_frequency=2, matrix_epsilon=1e-2),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_transposed_and_stacked_kernels_move_as_their_matrices_do(make, lowering):
    inputs, random = keras.Input((3, 6)), np.random.default_rng(0)
    x = layers.EinsumDense("bed,edh->beh", (3, 6))(layers.EinsumDense("bed,dhe->beh", (3, 6))(inputs))
    model = keras.Model(inputs, layers.EinsumDense("btd,ndh->btnh", (3, 2, 3))(x))
    ours, apart = built(make(), model), make()

    def matrices(a, b, c):
        return [*np.moveaxis(a, 2, 0), *b, np.swapaxes(c, 0, 1).reshape(6, 6)]

    plain = [variable(x, name="kernel") for x in matrices(*snapshot(model.weights))]
    for _ in range(4):
        gradients = [random.normal(size=w.shape) for w in model.weights]
        apply(ours, gradients, model.weights)
        apply(apart, matrices(*gradients), plain)
    assert_close(plain, matrices(*snapshot(model.weights)), 1e-3)


@pytest.mark.only("torch")
@pytest.mark.parametrize("has_model", [True, False])
def test_lora_and_recurrent_kernels_get_pytorchs_step(has_model):
    import torch

    model = keras.Sequential([keras.Input((2, 8)), layers.LSTM(16, use_bias=False), layers.Dense(64, use_bias=False)])
    model.layers[1].enable_lora(4)
    variables, optimizer = model.trainable_variables, ox.compat.torch.Muon(0.1)
    theirs = [torch.tensor(w.T.copy(), requires_grad=True) for w in snapshot(variables)]
    gradients = [np.random.default_rng(0).normal(size=v.shape).astype("float32") for v in variables]
    for weight, gradient in zip(theirs, gradients, strict=True):
        weight.grad = torch.tensor(gradient.T.copy())
    torch.optim.Muon(theirs, 0.1).step()
    apply(optimizer.bind(model) if has_model else optimizer, gradients, variables)
    assert_close(variables, [w.detach().numpy().T for w in theirs], 4e-3)  # Theirs iterates in bfloat16.


def convolutional():
    keras.utils.set_random_seed(0)
    body = [layers.DepthwiseConv2D(2), layers.Conv2D(2, 3), layers.LayerNormalization(), layers.Flatten()]
    return keras.Sequential([keras.Input((5, 5, 12)), *body, layers.Dense(2)])


def fit(model, epoch=0):
    model.fit(IMAGES, IMAGES[:, 0, 0, :2], 4, epoch + 1, initial_epoch=epoch, shuffle=False, verbose=0)


def rules_of(model):
    return [model.optimizer.describe_rule(v).rpartition(" as ")[2] for v in model.weights if len(v.shape) > 1]


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("way", ["load_model", "unbuilt", "trained", "set_weights"])
@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="An older Keras cannot read the layers of the file.")
@pytest.mark.filterwarnings("error:.*(Skipping|afresh)")
def test_a_run_that_was_saved_with_the_squarest_matrices_resumes_with_them(way, tmp_path):
    """The file is of 522f84a, after one `fit`. The other has the weights after a second."""
    path, model = SAVED / "format_1_squarest.keras", convolutional()
    model.compile(ox.Shampoo(0.02, precondition_frequency=5, matrix_epsilon=1e-2), "mse")
    if way == "load_model":
        model = keras.models.load_model(path)
    elif way == "set_weights":  # As Keras loads an `.h5` model.
        old = keras.models.load_model(path)
        model.set_weights(old.get_weights())
        built(model.optimizer, model).set_weights(snapshot(old.optimizer.variables))
    else:
        if way == "trained":
            fit(model)
            assert rules_of(model) == ["AdamW", "108 x 2", "8 x 2"]
        model.load_weights(path)
    fit(model, epoch=1)
    assert rules_of(model) == ["4 x 12", "9 x 24", "8 x 2"]
    assert_close(model.weights, np.load(SAVED / "format_1_squarest_end.npz").values(), 1e-4)
    model.save(tmp_path / "again.keras")
    assert rules_of(keras.models.load_model(tmp_path / "again.keras")) == rules_of(model)
    model.optimizer.reset()
    fit(model)
    assert rules_of(model) == ["AdamW", "108 x 2", "8 x 2"]


@pytest.mark.once
def test_a_list_of_slots_for_other_matrices_is_refused():
    model = convolutional()
    other, optimizer = built(ox.Shampoo(matrix_split=1), model), built(ox.Shampoo(), model)
    before = snapshot(optimizer.variables)
    with pytest.raises(ValueError, match="`weights` is not compatible"):
        optimizer.set_weights(snapshot(other.variables))
    assert_same_bits(snapshot(optimizer.variables), before)


@pytest.mark.once
def test_a_run_resumes_with_its_matrices_where_no_model_is_known_or_a_layer_is_frozen():
    model, other = convolutional(), convolutional()
    first, second = built(ox.SOAP(), model), ox.SOAP()
    gradients = [np.random.default_rng(0).normal(size=v.shape) for v in model.weights]
    apply(first, gradients, model.weights)
    model.layers[1].trainable = False
    state = first.state_dict()
    model.layers[1].trainable = True
    state["frozen"][0]["path"], state["frozen"][1]["path"] = (v.path for v in other.layers[1].weights)
    second.load_state_dict(state)
    other.set_weights(model.get_weights())
    second.build([v for v in other.weights if "/conv2d" not in v.path])
    for optimizer, own in ((first, model), (second, other)):
        apply(optimizer, gradients, own.weights)
    assert_same_bits(snapshot(other.weights), snapshot(model.weights))
    state["variables"][0]["role"] = ["matrix", [0], [7], []]
    with pytest.raises(ValueError, match="role of"):
        ox.SOAP().load_state_dict(state)


@pytest.mark.once
def test_a_group_overrules_the_layer():
    model = convolutional()
    groups = [ox.Group(model.layers[0].kernel, role="matrix"), ox.Group(ox.role("head"), role="other")]
    built(ox.Muon(flatten=True, groups=[*groups, ox.Group(model.layers[1].kernel, matrix_split=1)]), model)
    assert rules_of(model) == ["4 x 12", "3 x 72", "AdamW"]
    with pytest.raises(ValueError, match="`role` needs `flatten=True`"):
        built(ox.Muon(role="matrix"), model)


@pytest.mark.once
@pytest.mark.parametrize("way", ["as it is", "config", "pickle", "file"])
def test_selecting_by_role(way, tmp_path):
    model = convolutional()
    model.set_weights([np.ones(w.shape) for w in model.weights])
    optimizer = ox.SGD(0.5, weight_decay=1, groups=[ox.Group([ox.role("head"), model.layers[0]], lr_multiplier=0.5)])
    optimizer.exclude_from_weight_decay(ox.role("bias", "norm"))
    if way == "config":
        optimizer = ox.SGD.from_config(json.loads(json.dumps(optimizer.get_config())))
    built(pickle.loads(pickle.dumps(optimizer)) if way == "pickle" else optimizer, model)
    if way == "file":
        model.save(tmp_path / "model.keras")
        model = keras.models.load_model(tmp_path / "model.keras")
    apply(model.optimizer, [np.zeros(w.shape) for w in model.weights], model.weights)
    assert [w.mean() for w in snapshot(model.weights)] == [0.75, 1, 0.5, 1, 1, 1, 0.75, 1]
    assert "1 head, 1 bias, 1 other" in summary_of(model.optimizer)


@pytest.mark.once
@pytest.mark.parametrize("kinds", [(), ("gamma",), (["bias"],)])
def test_a_role_that_does_not_exist(kinds):
    with pytest.raises(ValueError, match="`role` takes one or more of"):
        ox.role(*kinds)


@pytest.mark.once
def test_the_summary_fits_80_columns_and_breaks_no_word():
    names = ["transformer_layer_11", "self_attention_layer", "feedforward_intermediate_dense"]
    model = layers.Dense(4096, name=names[-1])
    for name in reversed(names[:-1]):
        model = keras.Sequential([keras.Input((8,)), model], name=name)
    lines = []
    built(ox.SOAP(gradient_accumulation_steps=2), model).summary(print_fn=lines.append)
    assert max(map(len, lines[0].splitlines())) <= 80
    assert "…" not in lines[0]
    for word in (names[-1], "gradient_accumulation_steps=2", "max_precondition_dim=2048", "Hyperparameters", "head"):
        assert word in lines[0]


@pytest.mark.once
def test_a_flat_residual_network_has_a_depth_for_each_block():
    def normalized(x, name, width=4):
        return layers.BatchNormalization(name=f"{name}_norm")(layers.Conv2D(width, 1, name=name)(x))

    inputs = keras.Input((2, 2, 3))
    x = layers.ReLU()(normalized(inputs, "0"))
    for depth in (1, 2, 3):
        shortcut = normalized(x, f"{depth}_shortcut") if depth == 2 else x
        x = layers.ReLU()(shortcut + normalized(layers.ReLU()(normalized(x, f"{depth}_a")), f"{depth}_b"))
    model = keras.Sequential([keras.Input((2, 2, 3)), keras.Model(inputs, x), layers.Dense(2, name="4")])
    optimizer = ox.SGD(groups=ox.layerwise_decay(model, 0.5, nested=True))
    assert len(optimizer.groups) == 17
    assert all(group.lr_multiplier == 0.5 ** (4 - int(group.name[0])) for group in optimizer.groups)


@pytest.mark.once
@pytest.mark.parametrize("is_nested", [False, True])
def test_towers_and_heads_have_the_rate_of_their_distance_from_the_output(is_nested):
    def tower(x, side, heights):
        parts = [layers.Dense(2, name=f"{height}_{side}") for height in heights]
        for part in [keras.Sequential([keras.Input((2,)), *parts])] if is_nested else parts:
            x = part(x)
        return x

    users, items = keras.Input((2,)), keras.Input((2,))
    x = layers.Dense(2, name="2_both")(tower(users, "user", (5, 4, 3)) * tower(items, "item", (4, 3)))
    model = keras.Model([users, items], [tower(x, "deep_head", (1, 0)), tower(x, "head", (0,))])
    optimizer = ox.SGD(groups=ox.layerwise_decay(model, 0.5, nested=is_nested))
    rates = {group.name: group.lr_multiplier for group in optimizer.groups}
    assert len(rates) == 9
    assert rates == {name: 0.5 ** int(name[0]) for name in rates}
    listed = ox.layerwise_decay([layer for layer in model.layers if layer.weights], 0.5)
    assert [group.lr_multiplier for group in reversed(listed)] == [0.5**height for height in range(len(listed))]
