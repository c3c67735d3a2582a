"""Every GPU kernel, forward and backward, under conditions that show a memory fault or a race."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    HAS_GPU,
    IS_HOPPER,
    assert_same_bits,
    kernels_launched,
    portable_kernels,
    random,
    with_gradients,
)

import jax_ops
from jax_ops._core import custom_call

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

bind = functools.partial


def attention(size, kernel, queries=300, keys=300, heads=3, **options):
    shapes = [(2, queries, heads, size), *[(2, keys, 1, size)] * 2]
    return bind(jax_ops.sliding_window_attention, **options), shapes, kernel


def general(*arrays, **kw):
    options = {"is_causal": True, "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    return jax_ops.dot_product_attention(*arrays, random(7, (300, 300)) > 0, **options, **kw)


def paged(queries, size, cache, kernel="Decode", columns=40):
    def function(*arrays, **kw):
        q, *pools = jax.lax.stop_gradient(arrays)
        if cache:
            q, pools = q.astype(jnp.bfloat16), [x.astype(cache) for x in pools]
        table = np.arange(3 * columns).reshape(3, columns) * 7 % 50
        return jax_ops.paged_attention(q, *pools, table, np.array([640, 0, 333]), **kw)

    return function, [(3, queries, 4, size), *[(50, 16, 2, size)] * 2], kernel


def pool(shape, *geometry, kernel, **options):
    return lambda x, **kw: jax_ops.avg_pool3d(x, *geometry, **options, **kw), [shape], kernel


def layers(inputs, outputs, kernel, activation="gelu", shared=False):
    """Those with a shared x also get float32 parameters."""
    shapes = [(777, inputs) if shared else (3, 777, inputs), (3, inputs, outputs), (3, outputs)]

    def function(x, *parameters, **kw):
        if shared:
            parameters, kw["dtype"] = [p.astype(jnp.float32) for p in parameters], x.dtype
        return jax_ops.batch_fc(x, *parameters, activation=activation, **kw)

    return function, shapes, kernel


def cross_entropy(x, **kw):
    labels = np.arange(len(x)) % 70 - 1
    loss, aux = jax_ops.cross_entropy(x, labels, label_smoothing=0.1, return_aux=True, **kw)
    return loss + aux.entropy + aux.prediction


def scored(hidden, embedding, **kw):
    options = {"reduction": "none", "chunk_size": len(hidden) // 2}
    return jax_ops.linear_cross_entropy(
        hidden, embedding.T, np.arange(len(hidden)), **options, **kw
    )


def trained(hidden, embedding, **kw):
    return jax_ops.linear_cross_entropy(hidden, embedding.T, np.arange(len(hidden)) - 1, **kw)


def top_k(x, **kw):
    ids = (np.arange(len(x))[:, None] + np.arange(40) * 225) % x.shape[1]
    return jax_ops.top_k_distillation_loss(x, np.full(ids.shape, -4.0), ids, **kw)


def ensemble(lengths, kernel, gap=0, order=1):
    ends = np.cumsum(np.array(lengths) + gap)
    lengths, offsets = lengths[::order], (ends - lengths)[::order] if gap else None

    def function(x, weights, **kw):
        return jax_ops.ensemble_reduce(x, np.array(lengths), weights, offsets=offsets, **kw)

    return function, [(ends[-1] + 3,), (len(lengths),)], kernel


PADDED = np.where(np.arange(300) < 170, np.arange(300) // 70, -1)
# The function, its operands' shapes, and a kernel that it must launch on Hopper.
CASES = {
    "attention-64": attention(64, "Pipeline", window=(200, 30)),
    "attention-narrow-64": attention(
        64, "NarrowBackward", heads=2, window=(64, 9), segment_ids=np.arange(300) // 200
    ),
    "attention-narrow-128": attention(128, "NarrowBackward", heads=1),
    "attention-128": attention(128, "Pipeline", window=(200, 30), segment_ids=np.arange(300) // 70),
    "attention-narrow-padded": attention(64, "NarrowBackward", heads=1, segment_ids=PADDED),
    "attention-padded-refined": attention(
        64, "Pipeline", window=(None, 0), segment_ids=PADDED, precision="highest"
    ),
    "attention-256": attention(256, "Pipeline", window=(None, 0), segment_ids=np.arange(300) // 70),
    "attention-one-pass-64": attention(
        64, "OnePass", 200, 1100, window=(None, 0), query_offset=850
    ),
    "attention-one-pass-72": attention(
        72, "OnePass", 200, 1100, window=(None, 0), query_offset=850
    ),
    "attention-one-pass-128": attention(
        128, "OnePass", 200, 1100, window=(None, 0), query_offset=850
    ),
    "attention-one-pass-documents": attention(
        64,
        "VisitSpans",
        1000,
        1100,
        window=(None, 0),
        query_offset=100,
        segment_ids=(np.arange(100, 1100) // 300 - 1, np.arange(1100) // 300 - 1),
    ),
    "attention-wide-256": attention(
        256, "Pipeline", 600, 600, window=(None, 0), segment_ids=np.arange(600) // 250 - 1
    ),
    "attention-one-pass-mask": (
        bind(
            jax_ops.dot_product_attention,
            mask=np.arange(200)[:, None] // 70 != np.arange(1100) // 400,
        ),
        [(2, 200, 2, 128), *[(2, 1100, 2, 128)] * 2],
        "VisitSpans",
    ),
    "attention-wide-dropout": (
        bind(jax_ops.dot_product_attention, dropout_rate=0.1, dropout_rng=jax.random.key(0)),
        [(2, 70, 3, 64), *[(2, 530, 1, 64)] * 2],
        "Pipeline",
    ),
    "attention-wide-bias": (
        jax_ops.dot_product_attention,
        [(9, 150, 2, 128), *[(9, 261, 2, 128)] * 2, (2, 150, 261)],
        "SumSplits",
    ),
    "attention-decode": attention(
        128, "JoinPieces", 1, 20000, window=(None, 0), query_offset=19000
    ),
    "attention-decode-clusters": attention(
        128, "Decode", 7, 1000, window=(None, 0), query_offset=900
    ),
    "attention-decode-short": attention(64, "Decode", 2, 300, window=(150, 0), query_offset=280),
    "attention-decode-padded": (
        bind(jax_ops.dot_product_attention, key_value_seq_lengths=np.array([9999, 300])),
        [(2, 5, 8, 64), *[(2, 10000, 1, 64)] * 2],
        "KeySpans",
    ),
    "attention-decode-ragged": (
        bind(jax_ops.dot_product_attention, key_value_seq_lengths=np.arange(24) * 99),
        [(24, 5, 16, 64), *[(24, 2400, 2, 64)] * 2],
        "JoinFewPieces",
    ),
    "attention-decode-biased": (
        jax_ops.dot_product_attention,
        [(2, 1, 2, 64), *[(2, 2000, 1, 64)] * 2, (1, 2000)],
        "Merge",
    ),
    "attention-paged": paged(3, 128, None),
    "attention-paged-float8": paged(20, 64, jnp.float8_e4m3fn),
    "attention-prefill": paged(1900, 128, None, "BadPages", columns=70),
    "attention-prefill-float8": paged(1900, 128, jnp.float8_e4m3fn, "BadPages"),
    "attention-general": (
        general,
        [(2, 300, 4, 64), *[(2, 300, 2, 64)] * 2, (4, 300, 300)],
        "BiasGrad",
    ),
    "attention-general-aligned": (
        bind(jax_ops.dot_product_attention, is_causal=True),
        [(2, 200, 2, 128)] * 3 + [(2, 200, 200)],
        "BiasGrad",
    ),
    "attention-mask-256": (
        bind(
            jax_ops.dot_product_attention,
            mask=np.arange(300)[:, None] // 130 != np.arange(300) // 130,
        ),
        [(2, 300, 2, 256)] * 3,
        "MaskTiles",
    ),
    "attention-512": attention(512, "Pipeline", window=(200, 30)),
    "kl_div-long": (bind(jax_ops.kl_div, log_target=True), [(5, 20011)] * 2, "LongRows"),
    "kl_div-short": (
        bind(jax_ops.kl_div, log_target=True, reduction="row"),
        [(999, 37)] * 2,
        "ShortRows",
    ),
    "kl_div-long-where": (
        bind(jax_ops.kl_div, log_target=True, where=np.arange(20011) % 3 > 0),
        [(5, 20011)] * 2,
        "LongRows",
    ),
    "kl_div-short-where": (
        bind(jax_ops.kl_div, log_target=True, where=np.arange(999)[:, None] % 3 > 0),
        [(999, 37)] * 2,
        "ShortRows",
    ),
    "distillation-long": (jax_ops.distillation_loss, [(300, 9001)] * 2, "Cluster"),
    "distillation-short": (bind(jax_ops.distillation_loss, beta=0.5), [(300, 77)] * 2, "AnyRows"),
    "cross_entropy-long": (cross_entropy, [(300, 9001)], "Cluster"),
    "cross_entropy-by-row": (
        bind(jax_ops.cross_entropy, labels=np.arange(300) % 70 - 1, reduction="none"),
        [(300, 9001)],
        "KnownMoments",
    ),
    "cross_entropy-short": (cross_entropy, [(300, 77)], "AnyRows"),
    "linear_cross_entropy": (scored, [(300, 72), (1001, 72)], "MergeParts"),
    "linear_cross_entropy-gradient": (trained, [(1100, 72), (62001, 72)], "FusedGradient"),
    "linear_cross_entropy-small-gradient": (trained, [(700, 72), (3001, 72)], "FusedGradient"),
    "top-k-long": (top_k, [(300, 9001)], "Cluster"),
    "top-k-short": (top_k, [(300, 77)], "AnyRows"),
    "pool-direct": pool((3, 9, 13, 16), 2, kernel="Spread"),
    "pool-pairs": pool((3, 8, 12, 21), 4, kernel="Direct"),
    "pool-overlapping": pool((3, 9, 21, 37), 3, 1, 1, kernel="Overlapping"),
    "pool-overlapping-loops": pool((3, 9, 31, 37), 5, 3, 1, kernel="Overlapping"),
    "pool-columns": pool((9, 13, 11, 16), 2, 1, layout="NDHWC", kernel="Columns"),
    "pool-head": pool((2, 8, 7, 7, 72), (2, 7, 7), 1, layout="NDHWC", kernel="Planes"),
    "pool-global": pool((2, 33, 35, 37), (33, 35, 37), kernel="Windows"),
    "pool-global-small": pool((301, 1, 7, 7), (1, 7, 7), kernel="GlobalGradient"),
    "pool-signal": (
        bind(jax_ops.avg_pool, kernel_size=(3,), stride=2, channels_last=True),
        [(5, 301, 8)],
        "OneAxis",
    ),
    "pool-image": pool((3, 13, 11, 16), (1, 3, 3), 1, layout="NDHWC", kernel="Columns"),
    "pool-rows": (bind(jax_ops.adaptive_avg_pool, output_size=(3, 7)), [(5, 50, 61)], "Rows"),
    "pool-dilated": (
        bind(jax_ops.avg_pool, kernel_size=(3, 2), stride=1, dilation=2),
        [(3, 21, 37)],
        "Irregular",
    ),
    "pool-adaptive": (
        bind(jax_ops.adaptive_avg_pool, output_size=(2, 3), channels_last=True),
        [(3, 21, 37, 8)],
        "Windows",
    ),
    "batch_fc-tiny": layers(9, 11, "TinyBackward"),
    "batch_fc-narrow": layers(40, 24, "AddShares"),
    "batch_fc-panels": layers(80, 24, "PanelBackward", activation=None),
    "batch_fc-wide": layers(136, 200, "WideBackward"),
    "batch_fc-shared": layers(40, 24, "AddShares", "tanh", shared=True),
    "batch_fc-shared-wide": layers(136, 200, "WideBackward", None, shared=True),
    "ensemble-tiny": ensemble([5, 0, 100, 31], "Tiny"),
    "ensemble-block": ensemble([5000, *range(100), 3100], "Small"),
    "ensemble-streamed": ensemble([30000, *range(300), *[1] * 4000, 9000], "Tiles"),
    "ensemble-short": ensemble([3000, *[0, 1, 5, 2] * 3000, 70, *[1] * 9000], "ShortTiles"),
    "ensemble-few": ensemble([30000, *range(300), 9000], "FewModels", gap=3),
    "ensemble-short-gaps": ensemble([*[0, 1, 5, 2] * 3000, 70, 1], "ShortTiles", gap=1),
    "ensemble-gaps": ensemble([30000, *[0, 1, 5] * 2000, 9000], "Tiles", gap=3),
    "ensemble-reversed": ensemble([40000, *[0, 1, 5] * 2000, 9000], "Link", gap=3, order=-1),
}


class Step:
    def __init__(self, name):
        function, shapes, self.kernel = CASES[name]
        function = bind(function, implementation="cuda")
        operands = [random(i, shape, "bfloat16") for i, shape in enumerate(shapes)]
        cotangent = random(9, jax.eval_shape(function, *operands).shape)
        self.forward, self.function = function, with_gradients(function)
        self.arguments = jax.device_put((operands, cotangent))

    def compile(self, **options):
        return jax.jit(self.function).lower(*self.arguments).compile(options)


@pytest.fixture(params=[False, True], ids=["best", "portable"])
def path(request):
    with portable_kernels(request.param):
        yield


@pytest.fixture(params=CASES)
def step(request):
    # racecheck is too slow for the sizes that this kernel is chosen for. It takes no float32.
    is_16_bit = request.node.callspec.params.get("dtype") != "float32"
    if request.param == "linear_cross_entropy-small-gradient" and is_16_bit:
        request.getfixturevalue("fused_at_any_size")
    return Step(request.param)


@pytest.mark.skipif(not IS_HOPPER, reason="names Hopper's kernels")
def test_the_case_reaches_its_kernel(step):
    assert f"{step.kernel}Kernel" in kernels_launched(step.function, *step.arguments)


def test_one_run(step, path):
    """The one to run under memcheck, racecheck and synccheck."""
    run_once(step.forward, *step.arguments)


def test_whole_chunks(step, path):
    """The one for initcheck, which counts 16 bytes for the shorter copy at an array's end."""
    run_once(jax.vmap(step.forward), *in_multiples_of(8, step.arguments))


def run_once(function, operands, cotangent):
    """initcheck does not see what Hopper's tensor copies write, so what the forward saves goes by
    way of the host. `test_repeats_on_memory_that_held_nan` shows that what is read was written.
    """
    value, pullback = jax.device_get(jax.jit(bind(jax.vjp, function))(*operands))
    gradients = jax.jit(lambda f, c: f(c.astype(value.dtype)))(pullback, cotangent)
    assert all(np.isfinite(x).all() for x in (value, *jax.device_get(gradients)))


def in_multiples_of(elements, arrays):
    """Stacks of so many copies that each array's size is such a multiple."""
    copies = elements // math.gcd(elements, *(x.size for x in jax.tree.leaves(arrays) if x.ndim))
    return jax.tree.map(lambda x: np.stack([x] * copies), jax.device_get(arrays))


def test_repeats_on_memory_that_held_nan(step, path):
    compiled = step.compile()
    first = jax.device_get(compiled(*step.arguments))
    sizes = [*(x.nbytes for x in first), max(compiled.memory_analysis().temp_size_in_bytes, 1)]
    reuses = 0
    for _ in range(100):
        # Bytes of all ones are NaN in every type. The allocator gives the step what was just freed.
        poison = jax.block_until_ready([jax.device_put(np.full(n, 255, np.uint8)) for n in sizes])
        addresses = {x.unsafe_buffer_pointer() for x in poison}
        for x in poison:
            x.delete()
        results = compiled(*step.arguments)
        reuses += any(x.unsafe_buffer_pointer() in addresses for x in results)
        assert_same_bits(results, first)
        del results
    assert reuses > 50


def assert_alike(actual, expected):
    """Other alignments take other kernels, which round differently."""
    for got, want in zip(actual, expected, strict=True):
        got, want = (np.asarray(x, np.float32).ravel() for x in (got, want))
        assert np.linalg.norm(got - want) <= 0.01 * np.linalg.norm(want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_views_at_odd_offsets(step, dtype):
    """XLA passes a slice in place, at any offset, if its size is a multiple of 256 bytes."""
    leaves, tree = jax.tree.flatten(in_multiples_of(128, step.arguments))
    if dtype == "float32" and leaves[0].shape[-1] == 512 and step.kernel == "Pipeline":
        dtype = "float16"  # The kernels take no float32 heads of that size.
    leaves = [x.astype(dtype) for x in leaves]
    function = jax.vmap(lambda *arrays: step.function(*tree.unflatten(arrays)))
    expected = jax.device_get(jax.jit(function)(*leaves))

    @jax.jit
    def run(padded):
        return function(
            *(x[1:].reshape(like.shape) for x, like in zip(padded, leaves, strict=True))
        )

    assert_alike(run([np.pad(x.ravel(), (1, 0)) for x in leaves]), expected)


def test_a_result_written_over_its_operand():
    @functools.partial(jax.jit, donate_argnums=0)
    def smooth_first(x):
        return x.at[:1].set(jax_ops.avg_pool3d(x[:1], 5, 1, 2, implementation="cuda"))

    x = random(0, (2, 256, 256, 256))
    expected = jax_ops.avg_pool3d(x[:1], 5, 1, 2, implementation="cuda")
    assert_same_bits(smooth_first(jnp.asarray(x))[:1], expected)


def test_loading_the_kernels_early_starts_none(step, monkeypatch):
    def run():
        def function(*arguments):  # A new one, which is lowered afresh.
            return step.function(*arguments)

        lowered = jax.jit(function).lower(*step.arguments)
        launches = kernels_launched(function, *step.arguments).count("jax_ops")
        return "preload" in lowered.as_text(), launches, lowered.compile()(*step.arguments)

    is_preloaded, *expected = run()
    assert not is_preloaded and expected[0] > 0
    monkeypatch.setattr(custom_call, "_has_several_devices", lambda _: True)
    assert_same_bits(run(), [True, *expected])


def test_cuda_graphs(step):
    plain = step.compile(xla_gpu_enable_command_buffer="")
    captured = step.compile(
        xla_gpu_enable_command_buffer="FUSION,CUSTOM_CALL", xla_gpu_graph_min_graph_size=1
    )
    operands, cotangent = step.arguments
    for sign in (1, -1, 1):
        changed = [jnp.asarray(-np.asarray(x) if sign < 0 else x) for x in operands]
        assert_same_bits(captured(changed, cotangent), plain(changed, cotangent))
