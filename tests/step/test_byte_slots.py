"""`slot_dtype="8bit"`."""

import itertools
import platform

import keras
import numpy as np
import pytest
import recommender
import table
from exact_run import SHAPES, SPARSE, exact_run
from forks import Process
from helpers import (
    LOWERINGS,
    Sparse,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    slots_of,
    small_model,
    snapshot,
    variable,
    with_cxx,
)

import keras_optx as ox
from keras_optx import rules
from keras_optx.lowering import using

pytestmark = pytest.mark.filterwarnings("ignore:.*lazy group")
BYTES = {"slot_dtype": "8bit"}
SIZE = 2048
LOUD = np.arange(SIZE) % 32 == 0


def _widened(optimizer, position=0):
    optimizer.slot_dtype = None
    return slots_of(optimizer, position)


def _step_sizes(optimizer, scale, steps):
    """The root mean square of each element's last 100 steps."""
    w, random, squares = variable(np.zeros(SIZE)), np.random.default_rng(0), 0
    for t in range(steps):
        if t >= steps - 100:
            w.assign(np.zeros(SIZE))
        apply(optimizer, [scale(t) * random.standard_normal(SIZE)], [w])
        squares += w.numpy().astype("float64") ** 2 if t >= steps - 100 else 0
    return np.sqrt(squares)


def _adams_step_sizes(scale, steps):
    random, (m, v, squares) = np.random.default_rng(0), np.zeros((3, SIZE))
    for t in range(steps):
        g = scale(t) * random.standard_normal(SIZE)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        squares += (t >= steps - 100) * (1 - 0.999 ** (t + 1)) * (m / (np.sqrt(v) + 1e-7)) ** 2
    return np.sqrt(squares)


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "steps", "median_within", "largest"),
    [
        (lambda t: 1.0, 1000, 0.1, 3),
        (lambda t: np.where(LOUD, 1e3, 1), 1000, 0.1, 3),
        (lambda t: np.where(LOUD, 1e6, 1), 1000, np.inf, 10),
        (lambda t: 1.0 if t < 500 else 0.1, 5000, 0.1, 3),
    ],
    ids=["even", "outliers", "huge-outliers", "falling"],
)
def test_adams_steps_keep_their_size(scale, steps, median_within, largest, native):
    ratios = (_step_sizes(ox.Adam(1, **BYTES), scale, steps) / _adams_step_sizes(scale, steps))[~LOUD]
    assert abs(np.median(ratios) - 1) < median_within
    assert ratios.max() < largest


def _wrapped(name, **arguments):
    return getattr(ox, name)(*[ox.Adam()] * (name in ("Lookahead", "SWA")), **arguments)


ELEMENTWISE = [
    *((name, {}) for name in ox.optimizers.__all__ if name not in ("SGD", "LazyAdam", "AdamW", "Prodigy")),
    ("Prodigy", {"d0": 1e-3, "d_coef": 1e-3}),  # Left to grow on a loss with no minimum, its rate overflows.
    ("SGD", {"momentum": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
]


@pytest.mark.once
@pytest.mark.parametrize(("name", "arguments"), ELEMENTWISE, ids=[" ".join([n, *a]) for n, a in ELEMENTWISE])
def test_every_optimizers_steps_keep_their_size(name, arguments, native):
    def moves(slot_dtype):
        w, optimizer = variable(np.ones(SIZE)), _wrapped(name, **arguments, slot_dtype=slot_dtype)
        random = np.random.default_rng(0)
        for steps in (250, 50):
            (before,) = snapshot([w])
            for _ in range(steps):
                apply(optimizer, [np.where(LOUD, 100, 1) * (0.3 + random.standard_normal(SIZE))], [w])
        return (w.numpy() - before)[~LOUD]

    narrow, wide = moves("8bit"), moves(None)
    assert np.linalg.norm(narrow) / np.linalg.norm(wide) == pytest.approx(1, abs=0.1)
    assert np.linalg.norm(narrow - wide) < 0.25 * np.linalg.norm(wide)


def test_zeros_take_no_step_and_a_nan_spares_its_neighbours(lowering):
    gradients = np.random.default_rng(0).normal(size=(5, 100))
    clean, spoiled, idle = (variable(np.zeros(100)) for _ in range(3))
    for w, odd_one in ((clean, 0), (spoiled, np.nan), (idle, None)):
        optimizer = ox.Adam(**BYTES)
        for g in gradients:
            apply(optimizer, [0 * g if odd_one is None else [odd_one, *g[1:]]], [w])
    assert optimizer.lowering == lowering
    assert not idle.numpy().any()
    assert np.isnan(spoiled.numpy()[0])
    assert_same_bits([spoiled.numpy()[1:]], [clean.numpy()[1:]])


class Own(ox.Optimizer):
    slots = (rules.Slot("m"), rules.Slot("v"), rules.Slot("total"), rules.Slot("exact", holds="sum"))

    @staticmethod
    def rule(g, w, state, h):
        state.m, state.v = 0.5 * state.m + g, 0.5 * state.v + g**2
        state.total += abs(g)
        state.exact = g
        return state.m / (rules.sqrt(state.v) + state.total + 1)


def _kinds(optimizer, shape=(64,)):
    optimizer.build([variable(np.ones(shape))])
    slots = slots_of(optimizer)
    scales = dict(name.removesuffix("_scales").split(".") for name in slots if "." in name)
    return [scales.get(name, slot.dtype.name) for name, slot in slots.items() if "." not in name]


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda: ox.Adam(use_ema=True, **BYTES), ["signed", "square", "float32"]),
        (lambda: ox.Adamax(**BYTES), ["signed", "size"]),
        (lambda: ox.Adagrad(**BYTES), ["bfloat16"]),
        (lambda: ox.Ftrl(**BYTES), ["float32", "float32"]),
        (lambda: ox.ScheduleFreeAdamW(**BYTES), ["float32", "square"]),
        (lambda: ox.RMSprop(centered=True, **BYTES), ["float32", "float32"]),
        (lambda: ox.SGD(1, 0.9, gradient_accumulation_steps=2, **BYTES), ["signed", "float32"]),
        (lambda: Own(**BYTES), ["signed", "square", "bfloat16", "bfloat16"]),
    ],
)
def test_a_slot_that_a_byte_cannot_serve_stays_wider(make, kinds):
    assert _kinds(make()) == kinds


def test_adam_takes_two_bytes_a_parameter_and_the_summary_shows_each_slot():
    shapes = [(768, 100), (3, 3, 16, 33), (1000,), (500, 20), (4000, 3)]
    for shape in shapes:
        optimizer = ox.Adam(**BYTES)
        optimizer.build([variable(np.zeros(shape))])
        assert sum(slot.nbytes for slot in slots_of(optimizer).values()) <= 2.1 * np.prod(shape)
    wide, narrow, lines = variable(np.zeros(1024)), variable(np.zeros(2048)), []
    optimizer = ox.Adam(groups=[ox.Group(narrow, **BYTES)])
    optimizer.build([wide, narrow])
    optimizer.summary(160, lines.append)
    assert "momentum, float32: 4.00 KB" in lines[0]
    assert "velocity, 8bit: 2.03 KB" in lines[0]


def test_an_unknown_type_lists_the_known_ones():
    with pytest.raises(ValueError, match="slot_dtype.*'float32', 'bfloat16', '8bit'.*int8"):
        ox.Adam(slot_dtype="int8")
    with pytest.raises(ValueError, match="holds.*'signed'"):
        rules.Slot("m", holds="integer")


class Copying(ox.Optimizer):
    slots = (rules.Slot("signed", holds="signed"), rules.Slot("size", holds="size"))

    @staticmethod
    def rule(g, w, state, h):
        state.signed, state.size = g, abs(g)
        return 0.0


def test_rounding_is_close_and_unbiased_and_no_size_becomes_zero(lowering):
    block = np.resize([1, -1], 64) * np.logspace(0, -7, 64) * 3.1e-5
    values, optimizer = np.tile(block, (4096, 1)), Copying(**BYTES)
    apply(optimizer, [values], [variable(values)])
    signed, size = _widened(optimizer).values()
    floor = abs(block[0]) * 2.0**-17
    assert (abs(signed - block) <= abs(block) / 8 + floor).all()
    assert (abs(size - abs(block)) <= abs(block) / 16 + floor).all()
    assert (size > 0).all()
    np.testing.assert_allclose(signed.mean(0, dtype="float64"), block, rtol=0.004, atol=floor / 20)
    went_up = signed[:, :6] > block[:6]
    assert abs(np.corrcoef(went_up[1:, 0], went_up[:-1, 0])[0, 1]) < 0.05


@pytest.mark.parametrize("arguments", [{}, {"gradient_accumulation_steps": 2}], ids=["plain", "accumulating"])
@pytest.mark.sampled(2)
def test_every_lowering_gives_the_same_bits(arguments, table_size):
    runs = {}
    for mode in LOWERINGS:
        with using(mode):
            name, runs[name] = exact_run(**arguments)
    assert list(runs) == list(LOWERINGS.values())
    assert_same_bits(*runs.values())


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="The flags are x86's.")
@with_cxx
def test_every_vector_width_gives_the_same_bits():
    code = """
        import zlib, exact_run as t
        for dtype in ("8bit", "bfloat16"):
            name, slots = t.exact_run(slot_dtype=dtype)
            print(name, [zlib.crc32(slot.tobytes()) for slot in slots])
    """
    processes = [Process(code, CXX=f"g++ {flag}") for flag in ("", "-mno-avx512f", "-mno-avx")]
    (output,) = {process.finish() for process in processes}
    assert output.startswith("native-")


def test_a_lazy_step_and_a_skipped_one_leave_the_codes_alone(lowering, table_size):
    w, optimizer = variable(np.zeros((5, 70))), ox.LazyAdam(guards=[ox.guards.SkipNonFinite()], **BYTES)
    values = np.random.default_rng(0).normal(size=(5, 70))
    apply(optimizer, [Sparse(np.arange(5), values)], [w])
    before = list(slots_of(optimizer).values())
    apply(optimizer, [Sparse(np.arange(5), values * np.nan)], [w])
    assert_same_bits(list(slots_of(optimizer).values()), before)
    apply(optimizer, [Sparse(np.array([3, 3]), values[:2])], [w])
    changed = np.hstack(list(slots_of(optimizer).values())) != np.hstack(before)
    assert changed.any(axis=1).tolist() == [False, False, False, True, False]


def test_it_follows_the_formula_with_every_feature(lowering, table_size):
    guards, groups = (("ClipMoment", {"after": 1}), ("ClipNorm", {"limit": 9.0})), (([2], {"lazy": True}),)
    case = table.Case("AdamW", {"learning_rate": 0.01, "use_ema": True}, groups, guards)
    weights, gradients = table.stream(SHAPES, SPARSE, 5)
    _, _, reference = table.train(case, weights, gradients, itertools.repeat("float32"))
    narrow = case._replace(arguments=case.arguments | BYTES)
    variables = list(map(variable, weights))
    optimizer = narrow.optimizer(variables)
    for step in gradients:
        apply(optimizer, step, variables)
    assert optimizer.lowering == lowering
    assert_close(variables, reference.weights, 0.005)


def _compiled(slot_dtype):
    model = small_model()
    model.compile(ox.Adam(0.02, slot_dtype=slot_dtype), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def test_a_model_resumes_bit_for_bit(tmp_path):
    model = recommender.model(compiled_with=recommender.optimizer(**BYTES))
    recommender.fit(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    recommender.fit(model, 1), recommender.fit(loaded, 1)
    assert_same_bits(*(snapshot(m.weights + m.optimizer.variables) for m in (loaded, model)))


def _by_file(source, target, folder):
    source.save_weights(folder / "run.weights.h5")
    target.load_weights(folder / "run.weights.h5")


def _by_dictionary(source, target, folder):
    target.optimizer.load_state_dict(source.optimizer.state_dict())


def _by_checkpoint(source, target, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(optimizer=source.optimizer).write(str(folder / "run"))
    tf.train.Checkpoint(optimizer=target.optimizer).read(path)


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize(
    "move", [_by_file, _by_dictionary, pytest.param(_by_checkpoint, marks=pytest.mark.only("tensorflow"))]
)
def test_state_loads_into_any_other_type(move, tmp_path):
    types = [None, "8bit", "bfloat16"]
    for saved_type in types:
        source = _compiled(saved_type)
        apply(source.optimizer, table.stream([w.shape for w in source.weights], steps=1)[1][0], source.weights)
        targets = list(map(_compiled, types))
        for target in targets:
            move(source, target, tmp_path)
        same = targets[types.index(saved_type)]
        assert_same_bits(*(snapshot(m.optimizer.variables) for m in (same, source)))
        assert [t.optimizer.slot_dtype for t in targets] == types
        for target, name in itertools.product(targets, ("momentum", "velocity")):
            expected = _widened(source.optimizer)[name]
            assert abs(expected).min() > 0
            np.testing.assert_allclose(_widened(target.optimizer)[name], expected, rtol=0.07)


def test_a_float32_run_goes_on_in_one_byte():
    model = _compiled(None)
    first = fit(model, 2).history["loss"]
    model.compile(model.optimizer, "mse")
    model.optimizer.slot_dtype = "8bit"
    assert fit(model, 2).history["loss"][-1] < first[-1]
    assert slots_of(model.optimizer)["velocity"].dtype == "uint8"


@pytest.mark.only("tensorflow")
def test_a_table_on_servers(servers):
    def train(*layer, **arguments):
        model = recommender.model(*layer, compiled_with=recommender.optimizer(**BYTES), **arguments)
        recommender.fit(model, 1)
        assert slots_of(model.optimizer)["velocity"].dtype == "uint8"
        return recommender.weights(model)

    for remote, local in zip(train(ox.distribute.RemoteEmbedding, servers=servers), train(), strict=True):
        np.testing.assert_allclose(remote, local, atol=0.02)
