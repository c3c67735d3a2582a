"""Seeded shapes around the named workloads, to show that those are not special."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

Points = Iterator[tuple[str, dict[str, Any]]]

_DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
_OPERAND_BYTES = 2**27  # Far more than L2 holds.
_ANY_BYTES = [2**14, 2**20, 2**23, _OPERAND_BYTES, _OPERAND_BYTES]


def _attention() -> Points:
    for size, heads in ((64, 32), (128, 16), (256, 8)):
        for window in (2**n for n in range(6, 15)):
            shape = {"batch": 1, "tokens": 2**14, "heads": heads, "kv_heads": heads // 2}
            name = f"d{size}-{window if window < shape['tokens'] else 'causal'}"
            yield name, shape | {"head_dim": size, "window": [window - 1, 0], "dtype": "bfloat16"}


def _layer() -> Points:
    rng = random.Random(0)
    lengths = [64, 197, 512, 1023, 2048, 4097, 8192, 16001, 32768]
    for index in range(63):
        tokens, size = lengths[index % 9], [32, 64, 72, 80, 96, 128, 256][index % 7]
        group, kv_heads = rng.choice([1, 1, 2, 3, 4, 7, 8, 16]), rng.choice([1, 2, 4, 8])
        forms: dict[str, dict[str, Any]] = {"causal": {}, "bidirectional": {"causal": False}}
        if tokens >= 512:
            forms["packed"] = {"documents": tokens // 2}
        form, dtype = rng.choice(list(forms)), rng.choice(["bfloat16", "float16"])
        batch = max(1, _OPERAND_BYTES // (4 * tokens * kv_heads * group * size))
        yield (
            f"{index}-{form}-{batch}x{tokens}-{kv_heads}x{group}x{size}-{dtype}",
            {"batch": batch, "tokens": tokens, "heads": kv_heads * group, "kv_heads": kv_heads}
            | {"head_dim": size, "dtype": dtype, **forms[form]},
        )


def _decode() -> Points:
    rng = random.Random(0)
    for index in range(36):
        batch, size = [1, 2, 5, 16, 64, 256][index % 6], [64, 128, 256, 128, 96][index % 5]
        keys = rng.choice([n for n in (512, 2048, 8192, 32768, 131072) if batch * n <= 2**19])
        kv_heads, group = rng.choice([1, 2, 4, 8]), rng.choice([1, 2, 4, 7, 8, 16])
        left = rng.choice([None, None, 127, 1023])
        yield (
            f"{index}-{batch}x{keys}-{kv_heads}x{group}x{size}-{left or 'all'}",
            {"batch": batch, "keys": keys, "heads": kv_heads * group, "kv_heads": kv_heads}
            | {"head_dim": size, "left": left, "ragged": rng.random() < 0.5}
            | {"page": rng.choice([0, 0, 16, 128]), "dtype": rng.choice(["bfloat16", "float16"])},
        )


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


def _pooling() -> Points:
    rng = random.Random(0)
    sides = {1: (200, 20000), 2: (14, 130), 3: (8, 40)}
    for index in range(48):
        rank, dtype = index % 3 + 1, rng.choice(list(_DTYPES))
        size = [rng.randint(*sides[rank]) for _ in range(rank)]
        channels, channels_last = rng.choice([1, 3, 16, 20, 64, 128]), rng.random() < 0.6
        kernel = rng.choice([2, 3, 3, 4, 5, 7])
        sliding = {"window": [kernel] * rank, "stride": [rng.choice([1, 2, kernel])] * rank}
        forms: dict[str, dict[str, Any]] = {
            "plain": sliding,
            "padded": sliding | {"padding": kernel // 2, "count_include_pad": index % 2 == 0},
            "dilated": sliding | {"window": [min(kernel, 4)] * rank, "dilation": 2},
            "global": {"window": size},
            "adaptive": {"output": [rng.randint(1, 7) for _ in size]},
            "nearly-kept": {"output": [min(n * 3 // 4, 500) for n in size]},
        }
        form = list(forms)[index // 3 % len(forms)]
        batch = max(1, rng.choice(_ANY_BYTES) // (math.prod(size) * channels * _DTYPES[dtype]))
        shape = [batch, *size, channels] if channels_last else [batch, channels, *size]
        yield (
            f"{index}-{form}-{'x'.join(map(str, shape))}-{dtype}",
            forms[form] | {"shape": shape, "channels_last": channels_last, "dtype": dtype},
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
    # Either side of each limit on the instances, and then of those on the widths.
    sizes = [(32, 1023), (32, 1024), (31, 1024), (500, 1024), (8, 4096), (8, 128), (64, 4096)]
    pairs = [(24, 24), (6, 8), (7, 7), (14, 14), (15, 15), (64, 96), (128, 64), (144, 64)]
    for index in range(30, 58):
        (slots, instances), (inputs, outputs) = sizes[index % 7], pairs[index % 8]
        options = {
            "dtype": rng.choice(["float32", "bfloat16"]),
            "activation": rng.choice([None, None, "relu", "gelu", "tanh", "sigmoid"]),
            "parameter_dtype": rng.choice([None, "float32"]),
            "shared": rng.random() < 0.4,
            "slot_axis": rng.randint(0, 1),
        }
        yield (
            f"{index}-{slots}x{instances}x{inputs}x{outputs}-{options['dtype']}",
            options
            | {"slots": slots, "instances": instances, "in_dim": inputs, "out_dim": outputs},
        )


def _ensemble() -> Points:
    rng = random.Random(0)
    # Batch, models and logits: either side of the one-launch kernel's limits, and far from them.
    sizes = [(0, 7, 224), (1024, 32, 256), (1024, 32, 1024), (8192, 4, 64), (64, 256, 8192)]
    sizes += [(64, 16, 2**14 + 8), (0, 4096, 2**18), (0, 2**22, 2**24), (0, 64, 2**25)]
    sizes += [(64, 1024, 2**14), (64, 1025, 2**14)]
    for offsets in (False, True, "gaps", "shuffled", "overlapping"):
        for batch, models, logits in sizes:
            dtype, lengths = rng.choice(list(_DTYPES)), rng.choice(["equal", "uniform", "zipf"])
            yield (
                f"{batch}x{models}x{logits}-{lengths}-offsets-{offsets}-{dtype}".lower(),
                {"batch": batch, "models": models, "logits": logits}
                | {"lengths": lengths, "offsets": offsets, "dtype": dtype},
            )


# With the least speed-up over the best peer, at every point.
SWEEPS: dict[str, tuple[Callable[[], Points], float]] = {
    "attention": (_attention, 0.95),
    "layer": (_layer, 0.97),
    "decode": (_decode, 0.97),
    "avg_pool3d": (_avg_pool3d, 0.97),
    "pooling": (_pooling, 0.97),
    "batch_fc": (_batch_fc, 0.97),
    "ensemble_reduce": (_ensemble, 0.97),
}
