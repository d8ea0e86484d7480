"""The parameter shapes and the stream of ids that every speed figure is measured on."""

import numpy as np

TABLE_ROWS, TABLE_WIDTH, IDS_PER_BATCH = 1_000_000, 64, 16_384


def resnet50():
    def convolution(size, inputs, outputs):
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]  # With its batch normalization.

    shapes, channels = convolution(7, 3, 64), 64
    for inner, depth in zip((64, 128, 256, 512), (3, 4, 6, 3), strict=True):
        outer = 4 * inner
        for _ in range(depth):
            shapes += convolution(1, channels, inner) + convolution(3, inner, inner) + convolution(1, inner, outer)
            if channels != outer:
                shapes += convolution(1, channels, outer)
            channels = outer
    return shapes + _dense(channels, 1000)


def _encoder(width, depth):
    norm = [(width,), (width,)]
    block = 4 * _dense(width, width) + norm + _dense(width, 4 * width) + _dense(4 * width, width) + norm
    return norm + depth * block + _dense(width, width)


def bert():
    return [(rows, 768) for rows in (30522, 512, 2)] + _encoder(768, 12)


def _dense(inputs, outputs):
    return [(inputs, outputs), (outputs,)]


SHAPES = {
    "tiny": 3 * _dense(32, 32),
    "small": 250 * _dense(32, 32),
    "small-x10": 2500 * _dense(32, 32),
    "resnet50": resnet50(),
    "bert": bert(),
    "transformer": _encoder(256, 6),
    "sparse": [(TABLE_ROWS, TABLE_WIDTH)],
    "sparse-x10": [(10 * TABLE_ROWS, TABLE_WIDTH)],
}


def skewed_ids(seed, rows=TABLE_ROWS):
    """One batch of Zipf-distributed ids, with the popular ones spread over the table by Knuth's hash."""
    popularity = np.random.default_rng(seed).zipf(1.1, IDS_PER_BATCH) % rows
    return (popularity * 2_654_435_761 % rows).astype(np.int64)
