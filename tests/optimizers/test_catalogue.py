"""What the table does not cover: Keras's interface, Optax's numbers, and what is peculiar to one class."""

import functools
import inspect
import re

import keras
import numpy as np
import pytest
import table
from helpers import BACKEND, apply, assert_close, assert_same_bits, fit, has_twin, small_model, snapshot, variable
from reference import Reference

import keras_optx as ox
from keras_optx.functions.catalogue import BY_NAME


@pytest.mark.once
def test_changing_the_import_never_fails():
    theirs = {name for name in dir(keras.optimizers) if not name.startswith("_")}
    assert theirs - set(dir(ox)) == {"legacy"}  # Its classes only raise an error.
    assert ox.schedules.CosineDecay is keras.optimizers.schedules.CosineDecay
    assert type(ox.get("lion")) is type(ox.get(keras.optimizers.Lion())) is ox.Lion
    assert ox.deserialize(keras.optimizers.serialize(keras.optimizers.Nadam(beta_1=0.5))).beta_1 == 0.5
    assert ox.get(None) is None


@pytest.mark.once
@pytest.mark.skipif(not hasattr(ox, "MultiOptimizer"), reason="This Keras has none.")
def test_our_loss_scaling_takes_a_multi_optimizer():
    several = ox.MultiOptimizer(ox.OptimizerMap(ox.SGD(), {".*bias": ox.Adam()}))
    assert ox.LossScaleOptimizer(several).inner_optimizer is several


@pytest.mark.once
@pytest.mark.skipif(not has_twin("ScheduleFreeAdamW"), reason="The table leaves out what this Keras lacks.")
def test_every_class_has_a_row_its_maths_and_its_paper():
    assert {case.name.lower() for case in table.STOCK + table.OURS} | {"prodigy"} == BY_NAME.keys()  # See its peer.
    for cls in BY_NAME.values():
        lineage = cls.__mro__[: cls.__mro__.index(ox.Optimizer)]
        docs = "\n".join(inspect.cleandoc(base.__doc__) for base in lineage)
        formulas = "\n".join(re.findall(r"(?<=\n\n)(?:    .*\n)+", docs))
        assert re.search(r"\bw -?= .*\w", formulas), f"{cls.__name__} does not show how it moves w."
        own = inspect.signature(cls).parameters.keys() - inspect.signature(ox.Optimizer).parameters.keys()
        numbers = {name for name in own if isinstance(getattr(cls, name, None), ox.rules.Number)}
        assert numbers <= set(re.findall(r"\w+", docs)), cls.__name__
        assert re.search(r"References?: .*, (19|20)\d\d, ", docs), cls.__name__


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (lambda: ox.LARS(0.5), "lars", {}),
        (
            lambda: ox.LARS(0.5, 0.7, 0.1, 0.2, True, weight_decay=0.3),
            "lars",
            {"momentum": 0.7, "trust_coefficient": 0.1, "eps": 0.2, "nesterov": True, "weight_decay": 0.3},
        ),
        (lambda: ox.Adan(0.5, weight_decay=0.1), "adan", {"weight_decay": 0.1}),
        (lambda: ox.AdEMAMix(0.5, beta_2=0.9, weight_decay=0.1), "ademamix", {"b2": 0.9, "weight_decay": 0.1}),
        (
            lambda: ox.AdEMAMix(0.5, 0.8, 0.9, table.stairs(0.5, 0.75), table.stairs(1.0, 2.0, 4.0)),
            "ademamix",
            {"b1": 0.8, "b2": 0.9, "b3": table.stairs(0.5, 0.75), "alpha": table.stairs(1.0, 2.0, 4.0)},
        ),
    ],
)
@pytest.mark.sampled(2)
def test_matches_optax(ours, name, arguments):
    import optax

    weights, gradients = table.stream(table.SHAPES[:3])
    weights[1] *= 0
    peer = (getattr(optax, name, None) or getattr(optax.contrib, name))(0.5, **arguments)
    variables, optimizer, state = [variable(w) for w in weights], ours(), peer.init(weights)
    for step in gradients:
        apply(optimizer, step, variables)
        updates, state = peer.update(step, state, weights)
        weights = optax.apply_updates(weights, updates)
    assert_close(variables, weights, 1e-4)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "name", ["nadam", "lamb", "muon", "adafactor", "schedulefreeadamw", "novograd", "lookahead", "shampoo"]
)
@pytest.mark.sampled(2)
def test_classes_with_unusual_state_pass_the_public_check(name):
    inner = [ox.Lamb(0.01)] if name == "lookahead" else [0.01]
    cls, arguments = (
        ("Lamb", {"sync_period": 5, "slow_step_size": 0.5}) if name == "lookahead" else (BY_NAME[name].__name__, {})
    )

    def by_the_formula(w, gradients):
        reference = Reference(cls, {"learning_rate": 0.01, **arguments}, [w])
        for gradient in gradients:
            reference.apply([gradient])
        return reference.weights[0]

    ox.testing.check_optimizer(functools.partial(ox.create, name, *inner), by_the_formula)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ox.Muon(0.01, exclude_layers=["head"]),
        lambda: ox.SOAP(0.01, precondition_frequency=2, cautious=True),
        lambda: ox.SWA(ox.Prodigy(d0=1e-3), 1),
        lambda: ox.Lookahead(ox.NovoGrad(0.01, groups=[ox.Group("bias", lr_multiplier=2)]), 2, slot_dtype="bfloat16"),
    ],
    ids=["muon", "soap", "swa", "lookahead"],
)
@pytest.mark.sampled(2)
def test_fit_resumes_from_a_saved_model(make, tmp_path):
    model = small_model()
    model.compile(make(), "mse")
    before = fit(model).history["loss"]
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert fit(model).history["loss"] < before
    fit(loaded)
    assert_same_bits(snapshot(loaded.weights), snapshot(model.weights))


def test_slots_that_copy_the_weights_of_a_model_that_fit_builds():
    def trained(*inputs):
        start = keras.initializers.GlorotUniform(0)
        model = keras.Sequential([*inputs, keras.layers.Dense(1, kernel_initializer=start)])
        model.compile(ox.Lookahead(ox.ScheduleFreeAdamW(0.05), 2), "mse")
        fit(model)
        return snapshot(model.weights)

    assert_same_bits(trained(), trained(keras.Input((4,))))


@pytest.mark.once
@pytest.mark.skipif(not has_twin("Muon"), reason="This Keras has another.")
def test_muon_chooses_by_path_and_honours_exclusions_as_keras_does():
    weights, gradients = table.stream([(4, 3)] * 4, steps=3)
    results = []
    for module in (ox, keras.optimizers):
        variables = [variable(w, name=n) for w, n in zip(weights, ["Embeddings", "head", "a", "b"], strict=True)]
        optimizer = module.Muon(0.01, adam_weight_decay=0.5, weight_decay=0.9, exclude_layers=["^hea"])
        optimizer.exclude_from_weight_decay([variables[1], variables[2]])
        for step in gradients:
            apply(optimizer, step, variables)
        results.append(variables)
    assert_close(results[0], snapshot(results[1]))


@pytest.mark.skipif(not has_twin("ScheduleFreeAdamW"), reason="This Keras has none.")
def test_schedule_free_matches_keras_where_keras_heeds_beta_1():
    weights, gradients = table.stream(table.SHAPES[:1])
    ours, theirs = [variable(weights[0])], [variable(weights[0])]
    optimizer = ox.ScheduleFreeAdamW(0.05, beta_1=0.6 if BACKEND == "jax" else 1)
    stock = keras.optimizers.ScheduleFreeAdamW(0.05, beta_1=0.6)
    for step in gradients:
        apply(optimizer, step, ours), apply(stock, step, theirs)
    assert_close(ours, snapshot(theirs))


@pytest.mark.once
def test_adafactor_keeps_no_full_moment_for_a_matrix():
    optimizer = ox.Adafactor()
    optimizer.build([variable(np.ones((30, 20)))])
    assert [slot.shape for slot in optimizer.state_dict()["variables"][0]["slots"].values()] == [(30, 1), (1, 20)]


def test_ftrl_gives_exact_zeros_and_survives_a_rate_of_zero():
    w, optimizer = variable([0.3, 0.3]), ox.Ftrl(table.stairs(0.0, 0.5), l1_regularization_strength=2.0)
    for _ in range(3):
        apply(optimizer, [[0.01, 5.0]], [w])
    assert w.numpy()[0] == 0
    assert -1 < w.numpy()[1] < 0


@pytest.mark.once
def test_lookahead_offers_the_inner_hyperparameters_as_its_own():
    w, optimizer = variable([0.0]), ox.Lookahead(ox.SGD(1, momentum=0.5), 2, 0.25)
    apply(optimizer, [[1]], [w])
    optimizer.momentum, optimizer.learning_rate = 0.75, 2
    apply(optimizer, [[1]], [w])
    assert_close([w], [[-(1 + 0.75 + 2) / 4]])
    assert ox.Lookahead.from_config(optimizer.get_config()).momentum == 0.75
    for inner in (keras.optimizers.SGD(), optimizer):
        with pytest.raises(TypeError, match="from_keras"):
            ox.Lookahead(inner)


@pytest.mark.once
def test_tfa_lamb_leaves_excluded_variables_undecayed_and_unadapted():
    kernel, bias = variable([3.0, 4.0], name="kernel"), variable([3.0, 4.0], name="bias")
    optimizer = ox.compat.tfa.LAMB(0.1, weight_decay=1.0, exclude_from_weight_decay=["LayerNorm", "bias"])
    apply(ox.Lamb.from_config(optimizer.get_config()), [[1, 1]] * 2, [kernel, bias])
    x = np.array([4.0, 5.0])
    assert_close([kernel, bias], [[3, 4] - 0.1 * 5 * x / np.linalg.norm(x), [2.9, 3.9]])
