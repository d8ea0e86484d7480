"""Fuzzes the readers of data that may come from anyone: `python tests/fuzz.py READER [SEED] [COUNT]`.

They are `programs`; `state`; `stock`, for the state of Keras's own optimizers; and `calls`, for XLA's, which needs JAX.

Each takes valid samples, and changes a few of their parts or bytes. A reader must accept the result and then work, or
refuse it with a `ValueError` and change nothing. What is found goes into test_fuzz.py.
"""

import copy
import json
import math
import random
import sys
import warnings
from unittest import mock

import keras
import numpy as np
import table
from helpers import Sparse, apply, recorded_jobs, variable

import keras_optx as ox
from keras_optx import lowering
from keras_optx.interface import Rows, backend
from keras_optx.ir import codes
from keras_optx.ir.program import OPERATIONS, Program

_ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 13, 63, 64, 255, 2**31, 2**63, 2**64, 10**400),
    *(0.0, -0.0, 0.5, 1.0, 7.0, 1e-320, 1e308, math.inf, -math.inf, math.nan),
    *("", "inf", "dynamic", "float16", "bfloat16", "float64", "\0", "); abort(); (", "slot_0", "header"),
    *([], [[]], [0], [0, 0], ["slot_0", "slot_1"], {}, {"class_name": "system", "module": "os", "config": {}}),
]


def _places(tree):
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


def mutated(tree, rng, words=()):
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        places = list(_places(tree))
        (holder, key), (other, other_key), how = rng.choice(places), rng.choice(places), rng.random()
        if how < 0.1:
            del holder[key]
        elif how < 0.25:
            holder[key] = copy.deepcopy(other[other_key])
        elif how < 0.6 and type(holder[key]) is int:
            holder[key] += rng.choice([-2, -1, 1, 2])
        elif how < 0.6 and isinstance(holder[key], str) and words:
            holder[key] = rng.choice(words)
        elif how < 0.6 and isinstance(holder[key], np.ndarray):
            array = holder[key]
            holder[key] = rng.choice([array.ravel(), array[None], array.astype(str), array.astype(complex), array.T])
        else:
            holder[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
    return tree


def _as_text(tree, rng):
    text = bytearray(json.dumps(tree).encode())
    if rng.random() < 0.1:
        start = rng.randrange(len(text))
        text[start : start + rng.choice([1, 5, len(text)])] = rng.randbytes(rng.choice([0, 1, 3]))
    return bytes(text)


def _sample_programs():
    weights, gradients = table.stream([(3, 2), (3, 2)], [1], steps=1)
    with recorded_jobs() as jobs:
        case = table.Case("Adagrad", {"rowwise": True, "clipnorm": 1.0, "slot_dtype": "bfloat16", "lazy": True})
        table.train(case, weights, gradients, ["float16", "float32"])
        table.train(table.Case("LazyAdam", {"slot_dtype": "8bit"}), weights, gradients, ["float32"] * 2)
    return [json.loads(job.program.text) for job in jobs]


def run_natively(program, rng):
    rows, width = rng.randrange(1, 6), rng.randrange(1, 20)
    scales = codes.scales_shape((rows, width), program.works_by_rows)
    columns = [
        keras.Variable(
            "ones",
            scales if kind == codes.SCALES else (rows,) if per_row else (rows, width),
            codes.tensor_dtype(kind),
            trainable=False,
        )
        for per_row, kind in zip(program.per_row, program.storage, strict=True)
    ]
    takes_rows = program.works_by_rows or codes.SCALES not in program.storage
    gradient, visit = backend.constant(np.ones((rows, width)), program.gradient_dtype), lowering.Visit.DENSE
    if takes_rows and program.reads_gradient and program.gradient_dtype == program.dtype and rng.random() < 0.5:
        gradient = Rows(backend.constant([rng.randrange(rows) for _ in range(rows)], "int64"), gradient)
        visit = rng.choice([lowering.Visit.LISTED, lowering.Visit.PADDED])

    @backend.tracing.untraced
    def run(chosen):
        runner = chosen.lower(lowering.Job(program, [columns], visit))
        scalars = [backend.constant(rng.random(), "float64") for _ in range(program.scalar_count)]
        targets = [lowering.Target("fuzzed", (rows, width), columns[0])]
        with chosen.checked(chosen.admit([gradient], targets, scalars, columns), targets) as gradients:
            return runner(gradients, scalars)

    with lowering.using("native"):
        assert len(lowering.lower(run, columns[:1])) == len(program.norms)


def programs(seed, count, most_run=math.inf):
    """Returns how many were accepted. Up to `most_run` of those are compiled and run."""
    rng, samples, accepted = random.Random(seed), _sample_programs(), set()
    words = [*OPERATIONS, "gradient", "column", "scalar", "constant", "function", *codes.CODES, codes.SCALES]
    for _ in range(count):
        text = _as_text(mutated(rng.choice(samples), rng, words), rng)
        try:
            try:
                program = Program.from_text(text)
            except ValueError:
                continue
            if program not in accepted and len(accepted) < most_run:
                run_natively(program, rng)
            accepted.add(program)
        except Exception as error:
            error.add_note(f"The program was: {text!r}")
            raise
    return len(accepted)


class Saved:
    """An optimizer with every kind of state, and that state as a dictionary and as the arrays of a weight file."""

    def __init__(self):
        self.variables, self.optimizer = self.new()
        for _ in range(3):
            self.step(self.optimizer)
        self.optimizer.groups[0].beta_1 = 0.5
        self.state, self.arrays = self.optimizer.state_dict(), {}
        self.optimizer.save_own_variables(self.arrays)

    def new(self):
        variables = [variable(np.ones((3, 2))), variable(1.0, "bfloat16")]
        groups, guards = [ox.Group(variables[0], lazy=True, slot_dtype="8bit")], [ox.guards.ClipMoment()]
        return variables, ox.NovoGrad(0.1, gradient_accumulation_steps=2, groups=groups, guards=guards)

    def step(self, optimizer, variables=None):
        apply(optimizer, [Sparse(np.array([1]), np.ones((1, 2))), 1.0], variables or self.variables)

    def try_loading(self, load, is_built):
        """Returns whether it was accepted."""
        variables, optimizer = self.new()
        if is_built:
            optimizer.build(variables)
        before = optimizer.state_dict()
        try:
            load(optimizer)
        except ValueError:
            np.testing.assert_equal(optimizer.state_dict(), before)
            return False
        try:
            optimizer.build(variables)
        except ValueError:  # An optimizer that is not built can check the slots only now.
            assert not is_built
            return False
        self.step(optimizer, variables)
        optimizer.save_own_variables({})
        return True


def state(seed, count):
    """Returns how many were accepted."""
    rng, saved, accepted = random.Random(seed), Saved(), 0
    header = json.loads(saved.arrays["header"].tobytes())
    names = [*saved.optimizer._engine.settings.specs]
    for _ in range(count):
        if rng.random() < 0.5:
            given, method = mutated(saved.state, rng, names), "load_state_dict"
        else:
            text = _as_text(mutated(header, rng, names), rng)
            given, method = {**saved.arrays, "header": np.frombuffer(text, np.uint8)}, "load_own_variables"
            given = mutated(given, rng) if rng.random() < 0.1 else given
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                accepted += saved.try_loading(lambda o, m=method, g=given: getattr(o, m)(g), rng.random() < 0.7)
        except Exception as error:
            error.add_note(f"`{method}` was given: {given.get('header', np.zeros(0)).tobytes() or given!r}")
            raise
    return accepted


def stock(seed, count):
    """Returns how many were accepted."""
    rng, accepted = random.Random(seed), 0
    options = {"amsgrad": True, "use_ema": True, "gradient_accumulation_steps": 2}
    variables, theirs = [variable(np.ones((3, 2))), variable([1.0])], keras.optimizers.Adam(**options)
    apply(theirs, gradients := [np.ones((3, 2)), [1.0]], variables)
    for _ in range(count):
        arrays, ours = mutated([v.numpy() for v in theirs.variables], rng), ox.Adam(slot_dtype="8bit", **options)
        ours.build(variables)
        before = ours.state_dict()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Skipping variable loading")
                if rng.random() < 0.5:
                    ours.set_weights(arrays)
                else:
                    ours.load_own_variables({str(i): array for i, array in enumerate(arrays)})
        except (ValueError, UserWarning):
            np.testing.assert_equal(ours.state_dict(), before)
        except Exception as error:
            error.add_note(f"The arrays were: {arrays!r}")
            raise
        else:
            accepted += 1
            apply(ours, gradients, variables)
    return accepted


def _damaged_call(call, rng):
    operands, attributes, shape = list(call.operands), dict(call.attributes), call.norms_shape
    i, other, how = rng.randrange(len(operands)), rng.choice(operands), rng.randrange(7)
    if how == 0:
        operands[i] = operands[i].ravel()[: rng.choice([0, 1, -1])]
    elif how == 1:
        operands[i] = operands[i].astype(rng.choice(["uint8", "float16", "int32", "float32", "float64", "int64"]))
    elif how == 2:
        operands[i] = rng.choice([other, operands[i].T, operands[i][None], operands[i] * 0 - 1, operands[i] + 100])
    elif how == 3:
        operands.append(other)
    elif how == 4:
        attributes[rng.choice(["visit", "first", "mark_column"])] = rng.choice([-1, 0, 1, 2, 3, 4, 64, 2**31 - 1])
    elif how == 5:
        del attributes[rng.choice(list(attributes))]
    else:
        shape = rng.randrange(3), rng.randrange(3)
    return call._replace(operands=operands, attributes=attributes, norms_shape=shape)


def calls(seed, count):
    """Returns how many were accepted."""
    import jax

    from keras_optx.frameworks.jax.native import JaxLowering

    rng, samples, emit, accepted = random.Random(seed), [], JaxLowering.emit, 0

    def record(self, call):
        ones = [np.ones(x.shape, x.dtype) for x in call.operands]
        samples.append((self, call._replace(operands=ones)))
        return emit(self, call)

    case = table.Case("LazyAdam", {"slot_dtype": "8bit", "global_clipnorm": 1.0})
    with lowering.using("native"), mock.patch.object(JaxLowering, "emit", record):
        table.train(case, *table.stream([(3, 70), (3, 70), ()], [1], steps=1), ["float32"] * 3)
    for _ in range(count):
        chosen, call = rng.choice(samples)
        call = _damaged_call(call, rng)
        run = jax.jit(lambda *operands, chosen=chosen, call=call: emit(chosen, call._replace(operands=operands)))
        try:
            with chosen.with_float64():
                jax.block_until_ready(run(*call.operands))
            accepted += 1
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "keras-optx: " in str(error), (error, call)
    return accepted


if __name__ == "__main__":
    reader, seed, count = [*sys.argv[1:], *["0", "2000"][len(sys.argv) - 2 :]]
    readers = {function.__name__: function for function in (programs, state, stock, calls)}
    print(readers[reader](int(seed), int(count)), "of", count, "were accepted.")
