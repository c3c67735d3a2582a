"""The compiled extension's plans, for GPUs that this machine need not have."""

import dataclasses
import functools
import importlib
import itertools
import math
import re
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest
from harness import TARGETS, portable_kernels
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._core import extension, plan
from jax_ops._core.call import Call
from jax_ops._core.device import Device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has CUDA")

KB = 1024
MOST_ELEMENTS = 2**37  # More than any GPU holds.
GPUS = {
    "H100": Device(90, 132, 227 * KB),
    "A100": Device(80, 108, 163 * KB),
    "L4": Device(89, 58, 99 * KB),
    "B200": Device(100, 148, 227 * KB),
}
bind = functools.partial


@pytest.fixture(scope="module")
def cuda():
    return importlib.import_module("jax_ops._cuda")


def shaped(*shape, dtype="bfloat16", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def train(function):
    return lambda *x: jax.value_and_grad(lambda x: (function(*x) ** 2).sum())(x)


def calls_in(program):
    for equation in program.eqns:
        if isinstance(equation.params.get("call"), Call):
            yield equation.params["call"]
        for inner in jaxprs_in_params(equation.params):
            yield from calls_in(inner)


def varied(function, shapes, dtypes, resize):
    """The calls of a training step, each with `resize(call, pick)` many times."""
    pick = np.random.default_rng(0).choice
    for dtype in dtypes:
        with jax.enable_x64(dtype == "float64"):
            step = train(bind(function, implementation="cuda"))
            program = jax.make_jaxpr(step)(*(shaped(*x, dtype=dtype) for x in shapes))
        for call, _ in itertools.product(calls_in(program.jaxpr), range(150)):
            extents, options = resize(call, lambda *x: pick(np.array(x, object)))
            extents = tuple((dict(call.extents) | extents).items())
            call = dataclasses.replace(
                call, extents=extents, options=call.options._replace(**options)
            )
            fitting = MOST_ELEMENTS // max(math.prod(call.core_shape(x)) for x in call.operands)
            yield call, max(1, min(fitting, int(pick([1, 2, 7, 64, 1000]))))


def _attention(call, pick):
    tokens = pick(1, 17, 64, 197, 1024, 8192, 131072)
    extents = {"t": tokens, "s": pick(tokens, tokens, 40000), "k": pick(1, 8, 40)}
    extents |= {"g": pick(1, 1, 2, 7, 8, 64, 71), "h": (size := pick(8, 64, 72, 128, 192, 256))}
    options = {"left": pick(0, 64, 127, 1023, 4095, 2**40), "right": pick(0, 0, 64, 2**40)}
    return extents | {"v": pick(size, size, 128)}, options | {
        "full_precision": pick(False, False, True)
    }


def _biased(call, pick):
    extents, options = _attention(call, pick)
    size = pick(extents["h"], 1024 // call.operands[0].dtype.itemsize)
    return extents | {"h": size, "i": pick(1, extents["t"]), "j": extents["s"]}, options


def _pooling(call, pick):
    size = [pick(1, 8, 56, 192) for _ in range(3)]
    side = pick(1, 2, 3, 4, 7, 11, 1000)
    kernel = tuple(min(pick(side, side, 1), n) for n in size)
    stride = pick(kernel[0], 1, 2)
    output = [(n - k) // stride + 1 for n, k in zip(size, kernel, strict=True)]
    extents = dict(zip("dhwxyz", size + output, strict=True)) | {"c": pick(1, 1, 3, 64, 100)}
    return extents, {"kernel": kernel, "stride": (stride,) * 3}


def _adaptive(call, pick):
    return {axis: pick(1, 7, 45, 300) for axis in "dhwxyz"} | {"c": pick(1, 3, 64)}, {}


def _batch_fc(call, pick):
    extents = {"s": pick(1, 26, 500), "n": pick(1, 100, 1024, 65536)}
    extents |= {axis: pick(1, 9, 16, 24, 32, 48, 64, 96, 128, 256, 300) for axis in "io"}
    return extents, {"activation": pick(0, 0, 2, 4), "full_precision": pick(False, True)}


def _rows(call, pick):
    length = pick(1, 100, 4096, 50257, 128256, 262144, 10**7)
    listed = pick(1, 64, 1024)
    return {"k": listed, "o": listed + 1, "v": length, "c": length, "p": length // 4096 + 1}, {}


def _ensemble(call, pick):
    if "small" in call.target:
        most = 512 if call.operands[0].dtype == np.float64 else 1024
        return {"m": pick(1, 32, most), "l": pick(1, 200, 1000, 16 * most)}, {}
    return {"m": pick(1, 300, 2**20), "l": pick(1, 9000, 2**26)}, {}


def _with_ids(q, k, v, **rest):
    return jax_ops.sliding_window_attention(q, k, v, segment_ids=np.zeros(4, int), **rest)


def _top_k(x, **rest):
    return jax_ops.top_k_distillation_loss(x, [[0]] * 2, [[0]] * 2, **rest)


def _segments(models):
    return lambda x, w, **rest: jax_ops.ensemble_reduce(x, np.ones(models, int), w, **rest)


ALL = ["bfloat16", "float32", "float64"]
FAMILIES = {
    "attention": (jax_ops.sliding_window_attention, [(4, 1, 8)] * 3, ALL[:2], _attention),
    "attention-with-ids": (_with_ids, [(4, 1, 8)] * 3, ALL[:2], _attention),
    "attention-with-a-bias": (
        jax_ops.dot_product_attention,
        [(4, 1, 8)] * 3 + [(4, 4)],
        ALL[:2],
        _biased,
    ),
    "avg_pool3d": (bind(jax_ops.avg_pool3d, kernel_size=1), [(2, 2, 2)], ALL, _pooling),
    "adaptive": (bind(jax_ops.adaptive_avg_pool, output_size=[2]), [(3,)], ALL, _adaptive),
    "batch_fc": (jax_ops.batch_fc, [(2, 3, 4), (2, 4, 5), (2, 5)], ALL, _batch_fc),
    "batch_fc-shared": (jax_ops.batch_fc, [(3, 4), (2, 4, 5), (2, 5)], ALL, _batch_fc),
    "distillation": (jax_ops.distillation_loss, [(2, 3)] * 2, ALL, _rows),
    "labels": (bind(jax_ops.cross_entropy, labels=[0, 0]), [(2, 3)], ALL, _rows),
    "top-k": (_top_k, [(2, 3)], ALL, _rows),
    "kl_div": (jax_ops.kl_div, [(2, 3)] * 2, ALL, _rows),
    "ensemble-small": (_segments(3), [(3,), (3,)], ALL, _ensemble),
    "ensemble-large": (_segments(1100), [(1100,), (1100,)], ALL, _ensemble),
}
ON_HOPPER = [
    "attention",
    "attention-with-ids",
    "attention-with-a-bias",
    "batch_fc",
    "distillation",
    "labels",
    "top-k",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_plan_fits_its_gpu(cuda, family):
    on_hopper = set()
    for (call, batch), (name, gpu) in itertools.product(varied(*FAMILIES[family]), GPUS.items()):
        made = plan.ask(cuda, call, batch, gpu)
        where = name, batch, call, call.extents, made
        assert made.launches and not made.obstacle, where
        for kernel, blocks, threads, shared_bytes in made.launches:
            assert 1 <= blocks < 2**31 and threads in range(32, 1025, 32), where
            assert shared_bytes <= gpu.shared_bytes_per_block, where
            on_hopper |= {name} if kernel.startswith("sm90/") else set()
    has_hopper = cuda.has_hopper_kernels and family in ON_HOPPER
    assert on_hopper == ({"H100"} if has_hopper else set())


def on_device(device, ask, architectures="80 90a-real", cuda_version=13000):
    """The extension as it would be with that GPU."""
    return types.SimpleNamespace(
        plan=ask,
        describe_device=lambda _: (device[:3], device.driver or cuda_version),
        architectures=architectures,
        cuda_version=cuda_version,
    )


def lower(cuda, function, *operands, gpu="H100", **build):
    """The program for a GPU, and the launches of each plan made on the way."""
    launches = []

    def ask(*request):
        launches.append((answer := cuda.plan(*request))[2])
        return answer

    described = on_device(GPUS.get(gpu, gpu), ask, **build)
    traced = jax.jit(lambda *x: function(*x)).trace(*operands)
    with mock.patch.dict(extension._extensions, cuda=described):
        return traced.lower(lowering_platforms=("cuda",)).as_text(), launches


@pytest.mark.parametrize(
    ("architecture", "driver", "build", "reason"),
    [
        (75, 13000, {}, "compute capability 7.5, and the kernels need 8.0"),
        (70, 12040, {"cuda_version": 12090}, "compute capability 7.0"),
        (90, 12080, {}, "supports CUDA 12.8, and this build needs 13.0"),
        (89, 12020, {"cuda_version": 12090}, None),
        (120, 12080, {"cuda_version": 12090}, "supports CUDA 12.8, and this build needs 12.9"),
        (121, 12080, {"cuda_version": 12090, "architectures": "80 120-real"}, None),
        (120, 13000, {}, None),
        (86, 13000, {"architectures": "89-real"}, "no code for compute capability 8.6"),
        (100, 13000, {"architectures": "89-real 90a"}, "no code for compute capability 10.0"),
        (90, 13000, {"architectures": "80-virtual"}, None),
    ],
)
def test_a_gpu_that_the_build_cannot_serve_gets_xla(cuda, architecture, driver, build, reason):
    def text(implementation):
        loss = bind(jax_ops.distillation_loss, implementation=implementation)
        gpu = Device(architecture, 40, 99 * KB, driver)
        return lower(
            cuda, lambda x: loss(x, x) + loss(x[1:], x[1:]), shaped(4, 9), gpu=gpu, **build
        )[0]

    plan._fall_back.cache_clear()
    if reason is None:
        assert "custom_call @jax_ops" in text(None)
        return
    with pytest.warns(RuntimeWarning, match=reason) as warnings:
        assert "custom_call @jax_ops" not in text(None)
    assert len(warnings) == 1
    with pytest.raises(RuntimeError, match=reason):
        text("cuda")


def test_a_vmapped_loss_is_planned_as_one_batch(cuda):
    logits = [shaped(32, 128, 128256)] * 2
    whole = lower(cuda, train(jax_ops.distillation_loss), *logits)[1]
    assert lower(cuda, train(jax.vmap(jax_ops.distillation_loss)), *logits)[1] == whole
    assert (whole[0][0][0] == "sm90/long_rows") == cuda.has_hopper_kernels


@pytest.mark.parametrize(
    "transform",
    [lambda f: train(jax.vmap(f)), lambda f: jax.vmap(train(f))],
    ids=["grad-of-vmap", "vmap-of-grad"],
)
def test_vmapped_layers_are_planned_as_one_batch(cuda, transform):
    layer = bind(jax_ops.batch_fc, activation="gelu")
    shapes = [(8192, 96), (96, 24), (24,)]
    text, whole = lower(cuda, train(layer), *(shaped(128, *x) for x in shapes))
    mapped_text, mapped = lower(cuda, transform(layer), *(shaped(128, 1, *x) for x in shapes))
    assert mapped == whole
    assert mapped_text.count("custom_call @jax_ops") == text.count("custom_call @jax_ops") == 2
    assert (
        "custom_call @jax_ops" not in lower(cuda, train(layer), *(shaped(1, *x) for x in shapes))[0]
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")], ids=["batch", "heads"])
def test_a_sharded_decode_has_the_workspace_of_one_devices_share(cuda, axis_type, spec):
    decode = bind(jax_ops.sliding_window_attention, window=(None, 0), query_offset=8000)

    def pieces(batch, sharding=None):
        shapes = [(batch, 1, 32, 128), *[(batch, 8192, 8, 128)] * 2]
        text = lower(cuda, decode, *(shaped(*x, sharding=sharding) for x in shapes))[0]
        return int(re.findall(r"x(\d+)x524xf32", text)[-1])

    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    assert pieces(32) < pieces(32, NamedSharding(mesh, spec)) == pieces(4) == 33


@pytest.mark.parametrize("gpu", GPUS)
def test_every_paged_plan_fits_its_gpu(cuda, gpu):
    pick = np.random.default_rng(0).choice
    types = [("bfloat16",) * 2, ("float16", "float8_e4m3fn"), ("float32",) * 2]
    is_hopper = gpu == "H100" and cuda.has_hopper_kernels
    for (dtype, cache), size in itertools.product(types, [16, 96, 128, 256]):
        if (dtype, size) == ("float32", 256):
            continue
        pool, table = shaped(9, 16, 1, size, dtype=cache), shaped(1, 1, dtype="int32")
        function = bind(jax_ops.paged_attention, lengths=1, implementation="cuda")
        program = jax.make_jaxpr(function)(shaped(1, 1, 1, size, dtype=dtype), pool, pool, table)
        (call,) = calls_in(program.jaxpr)
        for _ in range(30):
            sizes = {"b": [1, 48, 3000], "t": [1, 4, 16, 900], "k": [1, 8, 600], "g": [1, 7, 16]}
            extents = {axis: int(pick(x)) for axis, x in (sizes | {"l": [1, 20, 8192]}).items()}
            extents = tuple((dict(call.extents) | extents).items())
            made = plan.ask(cuda, dataclasses.replace(call, extents=extents), 1, GPUS[gpu])
            clusters = ["sm90/decode"] * (is_hopper and cache == "bfloat16")
            tiles = ["sm90/forward" if is_hopper else "sm80/forward_wide"] * (dtype != "float32")
            assert made.launches[0].kernel in ["sm80/decode", *clusters, *tiles]
            for _, blocks, threads, shared_bytes in made.launches:
                assert blocks >= 1 and threads in range(32, 1025, 32)
                assert shared_bytes <= GPUS[gpu].shared_bytes_per_block


@pytest.mark.parametrize(("gpu", "portable"), [("H100", "0"), ("H100", "1"), ("A100", "0")])
@pytest.mark.parametrize("is_wide", [False, True])
def test_only_a_wide_window_reserves_the_one_pass_backwards_sums(cuda, gpu, portable, is_wide):
    least = 1024 if (gpu, portable) == ("H100", "0") and cuda.has_hopper_kernels else 384
    attend = bind(jax_ops.sliding_window_attention, window=(least - 2 + is_wide, 0))
    with portable_kernels(portable == "1"):
        text = lower(cuda, train(attend), *[shaped(2048, 2, 64)] * 3, gpu=gpu)[0]
    assert ("tile_records" in text) == is_wide
    assert ("portable = 1" in text) == (portable == "1")


@pytest.mark.parametrize(
    ("tokens", "is_packed", "is_one_pass"),
    [(1535, False, False), (1536, False, True), (8192, True, False), (8193, True, True)],
)
def test_rows_that_see_part_of_the_window_need_a_wider_one(cuda, tokens, is_packed, is_one_pass):
    ids = np.arange(tokens) // 1000 if is_packed else None
    attend = bind(jax_ops.sliding_window_attention, window=(None, 0), segment_ids=ids)
    text = lower(cuda, train(attend), *[shaped(tokens, 2, 64)] * 3, gpu="H100")[0]
    assert ("tile_records" in text) == (is_one_pass or not cuda.has_hopper_kernels)


@pytest.mark.parametrize(("batch", "is_one_pass"), [(8, True), (9, False)])
def test_few_packed_rows_of_grouped_heads_take_one_pass(cuda, batch, is_one_pass):
    ids = np.tile(np.arange(4096) // 1000, (batch, 1))
    attend = bind(jax_ops.sliding_window_attention, window=(None, 0), segment_ids=ids)
    shapes = [shaped(batch, 4096, heads, 64) for heads in (8, 2, 2)]
    text = lower(cuda, train(attend), *shapes, gpu="H100")[0]
    assert ("tile_records" in text) == (is_one_pass or not cuda.has_hopper_kernels)


def test_a_saved_program_reserves_them_at_a_symbolic_length(cuda):
    attend = bind(jax_ops.sliding_window_attention, window=(None, 0))
    spec = shaped(*jax.export.symbolic_shape("n, 1, 16"))
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    export = jax.export.export(jax.jit(train(attend)), platforms=["cuda"], disabled_checks=checks)
    with mock.patch.dict(extension._extensions, cuda=cuda):
        assert "tile_records" in export(*[spec] * 3).mlir_module()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("rows", [1000, 8192])
def test_hopper_scores_many_rows_with_no_logits(cuda, gpu, rows):
    def score(hidden, embedding):
        return jax_ops.linear_cross_entropy(hidden, embedding.T, np.zeros(rows, int))

    jax.clear_caches()
    described = on_device(GPUS[gpu], cuda.plan)
    with mock.patch.object(extension, "for_any_platform", lambda: described):
        text = lower(cuda, score, shaped(rows, 768), shaped(50257, 768), gpu=gpu)[0]
    is_fused = (gpu, rows) == ("H100", 8192) and cuda.has_hopper_kernels
    assert ("jax_ops_linear_cross_entropy" in text) == is_fused == ("dot_general" not in text)


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        ({}, True),
        ({"z_loss": 1e-4, "logits_soft_cap": 30.0, "reduction": "none"}, True),
        ({"label_smoothing": 0.1}, False),
        ({"dtype": "float16"}, False),
        ({"chunk_size": 512}, False),
        ({"gpu": "A100"}, False),
    ],
    ids=str,
)
def test_hopper_trains_many_rows_with_no_pass_over_the_logits(cuda, change, is_fused):
    options = dict(change)
    gpu, dtype = options.pop("gpu", "H100"), options.pop("dtype", "bfloat16")

    def loss(hidden, embedding):
        labels = np.zeros(8192, int)
        return jax_ops.linear_cross_entropy(hidden, embedding.T, labels, **options).sum()

    operands = [jax.ShapeDtypeStruct((n, 768), dtype) for n in (8192, 50257)]
    jax.clear_caches()
    described = on_device(GPUS[gpu], cuda.plan)
    with mock.patch.object(extension, "for_any_platform", lambda: described):
        text = lower(cuda, jax.grad(loss, (0, 1)), *operands, gpu=gpu)[0]
    is_fused &= cuda.has_hopper_kernels
    assert ("grad_scale" in text) == is_fused == ("@jax_ops_cross_entropy" not in text)
