"""Seeded shapes around the named workloads, to show that those are not special."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

Points = Iterator[tuple[str, dict[str, Any]]]

# The least speed-up over the best peer, at every point.
TARGET = 0.95
_DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
_OPERAND_BYTES = 2**27  # Far more than L2 holds.


def _attention() -> Points:
    for size, heads in ((64, 32), (128, 16), (256, 8)):
        for window in (2**n for n in range(6, 15)):
            shape = {"batch": 1, "tokens": 2**14, "heads": heads, "kv_heads": heads // 2}
            name = f"d{size}-{window if window < shape['tokens'] else 'causal'}"
            yield name, shape | {"head_dim": size, "window": [window - 1, 0], "dtype": "bfloat16"}


def _avg_pool3d() -> Points:
    rng = random.Random(0)
    windows = [(2, 2), (2, 2), (3, 1), (3, 2), (3, 3), (2, 1), (4, 4), (4, 2), (5, 1), (7, 1)]
    for index in range(40):
        kernel, stride = windows[index % len(windows)]
        layout, dtype = rng.choice(["NCDHW", "NDHWC"]), rng.choice(list(_DTYPES))
        volume = [rng.randint(8, 64), rng.randint(20, 130), rng.randint(20, 130)]
        channels = rng.choice([1, 3, 16, 20, 64, 96])
        depth = (1, 1) if rng.random() < 0.25 else (kernel, stride)
        pad = rng.choice([0, (kernel - 1) // 2])
        batch = max(1, _OPERAND_BYTES // (math.prod(volume) * channels * _DTYPES[dtype]))
        yield (
            f"{index}-k{kernel}s{stride}-{layout}-c{channels}-w{volume[2]}-{dtype}",
            {
                "batch": batch,
                "channels": channels,
                "volume": volume,
                "kernel": [depth[0], kernel, kernel],
                "stride": [depth[1], stride, stride],
                "padding": [min(pad, depth[0] // 2), pad, pad],
                "layout": layout,
                "dtype": dtype,
            },
        )


def _batch_fc() -> Points:
    rng = random.Random(0)
    widths = [1, 3, 4, 8, 9, 11, 16, 17, 24, 32, 33, 48, 64, 100, 128]
    for index in range(30):
        inputs, outputs = rng.choice(widths), rng.choice(widths)
        slots, dtype = rng.choice([3, 10, 26, 64, 200]), rng.choice(list(_DTYPES))
        yield (
            f"{index}-{slots}x{inputs}x{outputs}-{dtype}",
            {
                "slots": slots,
                "instances": _OPERAND_BYTES // (slots * (inputs + outputs) * _DTYPES[dtype]),
                "in_dim": inputs,
                "out_dim": outputs,
                "dtype": dtype,
            },
        )


SWEEPS: dict[str, Callable[[], Points]] = {
    "attention": _attention,
    "avg_pool3d": _avg_pool3d,
    "batch_fc": _batch_fc,
}
