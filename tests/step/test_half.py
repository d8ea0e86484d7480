"""Half-precision variables, and bfloat16 slots."""

import keras
import ml_dtypes
import numpy as np
import pytest
import table
from helpers import (
    LOWERINGS,
    Sparse,
    apply,
    assert_same_bits,
    fit,
    policy,
    recorded_jobs,
    slots_of,
    small_model,
    snapshot,
    variable,
)

import keras_optx as ox
from keras_optx import rules
from keras_optx.lowering import using

pytestmark = pytest.mark.filterwarnings("ignore:.*lazy group")


@pytest.mark.parametrize(
    ("dtype", "optimizer", "gradient", "steps", "expected", "tolerance"),
    [
        ("bfloat16", lambda: ox.SGD(1e-3), 1, 100, 0.9, 2**-9),
        ("bfloat16", lambda: ox.Adam(1e-3), 1, 100, 0.9, 2**-9),
        ("bfloat16", lambda: ox.Adam(1e-3, slot_dtype="bfloat16"), 1, 100, 0.9, 2**-8),
        ("float16", lambda: ox.Adam(1e-3), 1e-3, 1, 0.999, 2**-12),
        ("float16", lambda: ox.Adam(epsilon=1e-8), 0, 1, 1.0, 0),
    ],
    ids=["sgd", "adam", "narrow-slots", "tiny-gradient", "zero-gradient"],
)
@pytest.mark.sampled(2)
def test_small_updates_are_not_lost(dtype, optimizer, gradient, steps, expected, tolerance, lowering):
    w, optimizer = variable([1.0], dtype), optimizer()
    for _ in range(steps):
        apply(optimizer, [[gradient]], [w])
    assert optimizer.lowering == lowering
    assert w.dtype == dtype
    assert abs(float(w.numpy()[0]) - expected) <= tolerance


@pytest.mark.parametrize(
    "case",
    [
        table.Case("AdamW", {**table.RATE, "global_clipnorm": 2.0, "use_ema": True, "ema_overwrite_frequency": 4}),
        table.Case("Lamb", {**table.RATE, "lazy": True, "gradient_accumulation_steps": 2}),
        table.Case("Adagrad", {**table.RATE, "rowwise": True}, guards=(("SkipOnNorm", {"limit": 40.0}),)),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_a_half_variable_and_its_compensation_follow_float32(case, lowering, table_size):
    weights, gradients = table.stream(sparse=table.SPARSE)
    if case.guards:
        table.spoil(case, gradients)

    def coarse(x):
        return x._replace(values=coarse(x.values)) if isinstance(x, Sparse) else np.round(8 * x).clip(-255, 255) / 16

    weights, gradients = list(map(coarse, weights)), [list(map(coarse, step)) for step in gradients]
    variables, optimizer, reference = table.train(case, weights, gradients, ["bfloat16", "float16"] * 3)
    for i, (w, expected) in enumerate(zip(variables, reference.weights, strict=True)):
        held = w.numpy().astype("float64")
        np.testing.assert_allclose(held + slots_of(optimizer, i)["compensation"], expected, rtol=2e-5, atol=2e-5)
        np.testing.assert_allclose(held, expected, rtol=2**-8 if w.dtype == "bfloat16" else 2**-11, atol=2e-5)
    optimizer.finalize_variable_values(variables)
    reference.finalize()
    np.testing.assert_allclose(variables[0].numpy().astype("float64"), reference.weights[0], rtol=2**-8, atol=2e-5)


class Copying(ox.Optimizer):
    slots = (rules.Slot("first"), rules.Slot("second"), rules.Slot("third"))

    @staticmethod
    def rule(g, w, state, h):
        state.first = state.second = state.third = g
        return 0.0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_number_is_read_and_written_as_it_is(dtype, lowering):
    numbers = np.arange(1 << 16, dtype="uint16").view(dtype)
    if dtype == "bfloat16":  # Its subnormals are those of float32, which are flushed.
        numbers = numbers[~(abs(numbers.astype("float32")) < 2.0**-110)]
    w, optimizer = variable(numbers, dtype), Copying()
    apply(optimizer, [numbers], [w])
    np.testing.assert_array_equal(w.numpy().astype("float32"), numbers.astype("float32"))
    np.testing.assert_array_equal(slots_of(optimizer)["first"], numbers.astype("float32"))


def test_float16_rounds_as_numpy_does_from_subnormals_to_overflow(lowering):
    targets = (np.random.default_rng(0).normal(size=4001) * np.logspace(-9, 5, 4001)).astype("float32")
    targets = targets[targets.view("uint32") % 4096 != 0]  # Ties may go either way.
    w = variable(np.zeros(len(targets)), "float16")
    ox.SGD(1).apply([keras.ops.convert_to_tensor(-targets)], [w])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(w.numpy(), targets.astype("float16"))


def test_assigning_a_half_variable_leaves_no_old_compensation():
    w, optimizer = variable([100.0], "bfloat16"), ox.SGD(0.2)
    apply(optimizer, [[1]], [w])
    w.assign([0.0])
    apply(optimizer, [[0]], [w])
    assert w.numpy() == 0


def test_bfloat16_slots_are_unbiased_and_independent(lowering):
    value, size = 1 + 2**-9, 1 << 14  # A quarter of the way from 1 to the next bfloat16.
    variables, optimizer = [variable(np.zeros(size)) for _ in range(2)], Copying(slot_dtype="bfloat16")
    samples = []
    for _ in range(2):
        apply(optimizer, [np.full(size, value)] * 2, variables)
        samples += [slot for position in (0, 1) for slot in slots_of(optimizer, position).values()]
    assert {slot.dtype for slot in samples} == {np.dtype(ml_dtypes.bfloat16)}
    went_up = np.array([slot.astype("float32") for slot in samples]) * 2**7 - 2**7
    assert set(np.unique(went_up)) == {0, 1}
    np.testing.assert_allclose(went_up.mean(axis=1), 0.25, atol=0.015)
    went_up = np.vstack([went_up, np.roll(went_up[0], 1)])
    np.testing.assert_allclose(np.corrcoef(went_up), np.eye(13), atol=0.04)


def test_a_slow_average_still_decays(lowering):
    w, optimizer = variable(np.zeros(4096)), ox.Adam(slot_dtype="bfloat16")
    apply(optimizer, [np.full(4096, 1000**0.5)], [w])
    for _ in range(200):
        apply(optimizer, [np.zeros(4096)], [w])
    assert slots_of(optimizer)["velocity"].astype("float64").mean() == pytest.approx(0.999**200, rel=3e-3)


def _noise(mode, seed=0):
    values = np.random.default_rng(0).normal(size=(70, 1001)).astype("float32")
    values[0, :3] = np.inf, np.nan, -np.finfo("float32").max
    rows = np.arange(69, -1, -1)
    variables = [variable(np.zeros(shape)) for shape in (values.shape, values.shape, ())]
    with using(mode):
        optimizer = Copying(slot_dtype="bfloat16", lazy=True, seed=seed)
        for _ in range(2):
            apply(optimizer, [values, Sparse(rows, values[rows]), 0.3], variables)
    return [slot.astype("float32") for position in range(3) for slot in slots_of(optimizer, position).values()]


def test_the_random_bits_depend_on_the_seed_and_not_on_the_lowering(table_size):
    first, *others = map(_noise, LOWERINGS)
    for other in others:
        assert_same_bits(other, first)
    assert np.isinf(first[0][0, 0])
    assert np.isnan(first[0][0, 1])
    assert (_noise(next(iter(LOWERINGS)), seed=1)[0] != first[0]).mean() > 0.2


def test_a_run_resumes_exactly_though_its_variables_arrived_in_another_order(lowering):
    weights, gradients = table.stream([(50,), (50,)], steps=6)
    variables, optimizer = [variable(w, "bfloat16") for w in weights], ox.Adam(0.01, slot_dtype="bfloat16", seed=7)
    optimizer.build(variables[::-1])
    for step in gradients[:3]:
        apply(optimizer, step, variables)
    copies, resumed = [variable(w.numpy(), "bfloat16") for w in variables], ox.Adam.from_config(optimizer.get_config())
    resumed.load_state_dict(optimizer.state_dict())
    for step in gradients[3:]:
        apply(optimizer, step, variables), apply(resumed, step, copies)
    assert_same_bits(snapshot(copies + resumed.variables), snapshot(variables + optimizer.variables))


def test_slot_dtype_goes_by_group_and_converts_what_there_is():
    wide, narrow, double = variable([1.0]), variable([1.0]), variable([1.0], "float64")
    optimizer = ox.SGD(1, 0.5, use_ema=True, groups=[ox.Group(narrow, slot_dtype="bfloat16")])
    apply(optimizer, [[1.5]] * 2, [wide, narrow])
    assert [slot.dtype.name for i in (0, 1) for slot in slots_of(optimizer, i).values()] == [
        *("float32", "float32", "bfloat16", "float32")
    ]
    optimizer.slot_dtype = "bfloat16"
    assert_same_bits(*([*slots_of(optimizer, i).values()] for i in (0, 1)))
    if double.dtype == "float64":
        with pytest.raises(ValueError, match="slot_dtype=None"):
            optimizer.build([double])
    with pytest.raises(ValueError, match="slot_dtype"):
        ox.SGD(slot_dtype="float16")


def test_plain_sgd_on_a_half_table_visits_only_the_listed_rows(native):
    with recorded_jobs() as jobs:
        apply(ox.SGD(), [Sparse(np.array([1]), np.ones((1, 2)))], [variable(np.ones((3, 2)), "bfloat16")])
    assert [job.visit for job in jobs] == ["listed"]


def test_a_bfloat16_model_fits_and_resumes(tmp_path):
    with policy("bfloat16"):
        model = small_model()
        model.compile(ox.AdamW(0.02), "mse")
        losses = fit(model, 4).history["loss"]
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
    assert losses[-1] < 0.8 * losses[0]
    assert model.weights[0].dtype == "bfloat16"
    assert_same_bits(*(snapshot(m.weights + m.optimizer.variables) for m in (loaded, model)))
