"""`recommended`, and the cheaper products that it uses."""

import keras
import numpy as np
import pytest
from helpers import OWN_LOWERING, apply, assert_same_bits, fit, no_warning, policy, small_data, small_model, variable

import keras_optx as ox
from keras_optx import stacks
from keras_optx.interface import backend


def _tagger():
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Embedding(9, 8), keras.layers.Dense(16, "relu"), keras.layers.LayerNormalization()]
    return keras.Sequential([keras.Input((), dtype="int32"), *stack, keras.layers.Dense(9)])


def _trained(model, optimizer, epochs, **arguments):
    ids = np.arange(64) % 9
    if not model.compiled:
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model.fit(ids, (ids * 4) % 9, 16, epochs, verbose=0, shuffle=False, **arguments).history["loss"]


@pytest.mark.exhaustive("jax", "tensorflow")
def test_it_beats_adam_and_resumes_from_a_file(tmp_path):
    model, stock = _tagger(), _tagger()
    optimizer = ox.recommended(model, np.int64(40))
    with pytest.warns(UserWarning, match="stopped after 20 steps.*`steps=40`"):
        _trained(model, optimizer, 5)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    with no_warning("steps"):
        ours, resumed = (_trained(own, own.optimizer, 5)[-1] for own in (model, loaded))
    assert ours == resumed < _trained(stock, "adam", 10)[-1] / 4
    assert_same_bits(loaded.get_weights(), model.get_weights())
    assert [optimizer.describe_rule(v)[:4] for v in model.weights if len(v.shape) == 2] == ["Adam", "Muon", "Muon"]
    assert not optimizer.lazy and float(optimizer.learning_rate) == 0
    with pytest.warns(UserWarning, match="stopped learning.*`steps=40`"):
        _trained(loaded, loaded.optimizer, 5)


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.sampled(2)
def test_under_accumulation_and_mixed_precision_with_groups_of_ones_own(pretrained):
    with policy("mixed_float16"):
        model = _tagger()
    options = {"gradient_accumulation_steps": 2, "lazy": True, "groups": [ox.Group(model.layers[1], lr_multiplier=0.0)]}
    before = model.layers[1].get_weights()
    with no_warning("steps"):
        losses = _trained(model, ox.recommended(model, 40, pretrained=pretrained, **options), 10)
    assert losses[-1] < losses[0]
    assert_same_bits(model.layers[1].get_weights(), before)


@pytest.mark.once
def test_a_pretrained_rate_follows_the_size_of_the_weights_and_lora_has_its_own():
    def peak(model, steps=100, **arguments):
        return ox.recommended(model, steps, pretrained=True, **arguments).get_config()["learning_rate"]["config"][
            "peak"
        ]

    model = small_model()
    model.set_weights([np.full_like(w, 0.04) for w in model.get_weights()])
    assert [peak(model), peak(model, 3200), peak(model, learning_rate=0.5)] == pytest.approx([4e-5, 2e-5, 0.5])
    for layer in model.layers[:2]:
        layer.enable_lora(2)
    assert peak(model) == 2e-3
    model.compile(ox.recommended(model, 30, pretrained=True), "mse")
    losses = fit(model, 10).history["loss"]
    assert losses[-1] < losses[0] and np.any(model.layers[0].lora_kernel_b.numpy())


@pytest.mark.once
def test_what_it_cannot_serve_is_refused_and_one_step_is_a_run():
    model = small_model()
    for steps in (0, -1, 2.5, "9", None, True):
        with pytest.raises((ValueError, TypeError), match="`steps`"):
            ox.recommended(model, steps)
    for name, value in {"learning_rate": ox.schedules.Warmup(0.1, 1), "pretrained": "yes", "groups": "head"}.items():
        with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
            ox.recommended(model, 9, **{name: value})
    with pytest.raises(ValueError, match="no trainable variables. Build it"):
        ox.recommended(keras.Sequential([keras.layers.Dense(1)]), 9)
    before = model.get_weights()[0]
    model.compile(ox.recommended(model, 1), "mse")
    model.train_on_batch(*small_data())
    assert not np.allclose(model.get_weights()[0], before)


@pytest.mark.parametrize("lowering", OWN_LOWERING, indirect=True)
@pytest.mark.parametrize("product_dtype", [None, "bfloat16"])
def test_polar_express_gives_numpys_polar_factor_in_four_steps(product_dtype, lowering):
    random, gradients = np.random.default_rng(0), []
    for shape in [(12, 12), (6, 40), (40, 6)]:
        u, _, v = np.linalg.svd(random.normal(size=shape), full_matrices=False)
        gradients += [u * np.geomspace(1, 0.01, len(v)) @ v, np.outer(u[:, 0], v[0])]
    weights = [variable(0 * g) for g in gradients]
    arguments = {"polar_express": True, "ns_steps": 4, "product_dtype": product_dtype}
    apply(ox.Muon(1.0, rms_rate=None, **arguments), gradients, weights)
    for w, g in zip(weights, gradients, strict=True):
        u, sizes, v = np.linalg.svd(g, full_matrices=False)
        assert np.linalg.norm(w.numpy(), 2) < 1.4
        assert np.diag(u.T @ -w.numpy() @ v.T)[sizes > 1e-3] == pytest.approx(1, abs=0.36)


@pytest.mark.once
def test_polar_express_refuses_what_it_would_ignore():
    for name, value in {"muon_a": 3.0, "ns_steps": 9}.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            ox.Muon(polar_express=True, **{name: value}).build([variable(np.ones((2, 2)))])
    assert len(ox.optimizers.orthogonal.polar_express(8)) == 8


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_symmetric_product_is_numpys(transposed, monkeypatch):
    monkeypatch.setattr(stacks, "_WORTH_HALVING", 0)
    x = np.random.default_rng(0).normal(size=(2, 515, 7)).astype("float32")
    given = backend.constant(x.transpose(0, 2, 1) if transposed else x, "float32")
    found = stacks.symmetric_product(given, given, transposed, not transposed)
    np.testing.assert_allclose(backend.on_host(found), x @ x.transpose(0, 2, 1), atol=1e-4)
