"""The state and the scalars that every step knows by name."""

from keras_optx.ir.expression import Column, Value, scalar

AVERAGE = Column("average")
ACCUMULATOR = Column("gradient_accumulator", per_replica=True)
TOUCHED = Column("touched_rows", per_row=True, per_replica=True)
COMPENSATION = Column("compensation")  # What a half-precision variable lacks of its float32 value.

# Counters, which hold one number for each variable.
UPDATES = "updates"
PENDING = "pending"  # Gradients given to `accumulate` since the last `step`.
NOISE_STREAM = "noise_stream"  # Tells its random bits from other variables'. It is state, so that runs resume.
SLOT_PREFIX = "slot_"  # A rule's own, which need not be whole.

# Scalars that are not in the table of hyperparameters.
COUNT_PREFIX = "count:"
PERIOD_PREFIX = "every:"  # 1 on every n-th update.
RATE_VARIABLE = "learning_rate.variable"
UNSCALE = "unscale"
MICRO_BATCHES = "micro_batches"
SEED = "seed"
SIZE = "size"

CLIPS = frozenset({"clipnorm", "global_clipnorm", "clipvalue"})


def count(counter: str) -> Value:
    return scalar(COUNT_PREFIX + counter)


def guard_name(index: int) -> str:
    return f"guard_{index}"
