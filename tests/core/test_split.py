"""A sequence, the classes or a pooled axis divided among devices: the values, and the traffic.

The mesh has 2 devices along "data" and 4 along "x" unless a test says otherwise. Traffic is the
bytes that each collective leaves on one device, in float32.
"""

import functools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import HAS_GPU, assert_close, crossed, kernel_results, lowered_for_a_gpu, random
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import SHARDED, Divided, collectives, cpu_mesh
from operator_table import assert_trees_close

import jax_ops
from jax_ops import avg_pool, cross_entropy, dot_product_attention, sliding_window_attention
from jax_ops._attention.arguments import parse_heads

WAYS = ["explicit", "auto", "shard_map"]
ROWS, SEQUENCE, CLASSES = P("data"), P("data", "x"), P("data", None, "x")

# A device has 8 tokens of one sequence, and a token's key takes 32 bytes, as does its value.
QKV = [((2, 32, 4, 4), SEQUENCE), ((2, 32, 2, 4), SEQUENCE), ((2, 32, 2, 4), SEQUENCE)]
DOCUMENTS = np.array([[0] * 5 + [1] * 14 + [2] * 10 + [-1] * 3, [3] * 32])
# A device has 5 classes of 3 rows. A number for each row takes 12 bytes.
LOGITS = (2, 3, 20), CLASSES
LABELS = np.array([[0, 7, 19], [-1, 12, 5]]), ROWS
IDS = np.array([[[0, 19, 7], [3, -1, 4], [10, 11, 12]]] * 2)
LIST = [(np.float32(-1.5 - IDS % 3), ROWS), (IDS, ROWS)]
MODEL = [((2, 3, 6), ROWS), ((6, 20), P(None, "x"))]
MOMENTS = 3 * 4 * 8 * 4  # 8 numbers for each row from each device.


def _documents(q, k, v, sinks, ids, **rest):
    options = {"window": (11, 2), "query_offset": 1, "return_residual": True}
    return sliding_window_attention(q, k, v, sinks=sinks, segment_ids=ids, **options, **rest)


def _pairs(q, k, v, alibi, mask, start, lengths, **rest):
    return dot_product_attention(
        *(q, k, v, alibi, mask),
        local_window_size=(4, 5),
        key_ranges=(start, start + 9),
        key_value_seq_lengths=lengths,
        dropout_rate=0.3,
        dropout_rng=jax.random.key(1),
        **rest,
    )


def _halo(*tokens, sizes=(32, 32)):
    """There and back."""
    return [n * size for n in tokens for size in sizes] * 2


ATTENTION = {
    "window": (
        Divided(functools.partial(sliding_window_attention, window=(3, 0)), QKV, SEQUENCE),
        {"collective-permute": _halo(3)},
    ),
    # The offset leaves 10 keys before and 3 after. The sinks' gradient is summed.
    "two-hops": (
        Divided(_documents, [*QKV, ((4,), P()), (DOCUMENTS, SEQUENCE)], SEQUENCE),
        {"collective-permute": sorted([8, 12, 32, *_halo(8, 2, 3)])},
    ),
    "pairs": (
        Divided(
            _pairs,
            [
                *[((1, *shape[1:]), P(None, "x")) for shape, _ in QKV],
                ((4, 1, 32), P(None, None, "x")),
                (random(3, (32, 32)) > -1, P("x")),
                (np.arange(32) - 5, P("x")),
                (np.array([27]), P()),
            ],
            P(None, "x"),
        ),
        {"collective-permute": sorted([16, 20, *_halo(4, 5, sizes=(32, 32, 16))])},
    ),
}


@crossed({"name": ATTENTION, "way": WAYS[::-1]})
def test_a_window_fetches_its_halo(name, way):
    call, traffic = ATTENTION[name]
    found = collectives(call.check(way))
    assert set(found.pop("all-reduce", [])) <= {4 * 4}
    assert found == traffic


@pytest.mark.parametrize("way", WAYS)
def test_attention_with_no_bound_gathers_only_keys_and_values(way):
    def attend(q, k, v, bias, **rest):
        return dot_product_attention(q, k, v, bias, is_causal=True, **rest)

    program = Divided(attend, [*QKV, ((2, 1, 32, 32), CLASSES)], SEQUENCE).check(way)
    back = {"reduce-scatter": [256] * 2} if way == "shard_map" else {"all-reduce": [1024] * 2}
    assert collectives(program) == {"all-gather": [1024] * 2, **back}


def test_a_sequence_on_two_mesh_axes_in_another_order():
    spec = P(None, ("x", "data"))
    attend = functools.partial(jax_ops.packed_sliding_window_attention, window=(5, 1))
    Divided(attend, [((1, 32, 3, 1, 4), spec)], spec).check("auto", axis_name=("x", "data"))


def test_wide_ids_and_a_traced_offset_count_over_all_shares():
    def attend(q, k, v, query_ids, key_ids, offset, **rest):
        options = {"segment_ids": (query_ids, key_ids), "query_offset": offset, "window": (9, 0)}
        return sliding_window_attention(q, k, v, **options, **rest)

    ids = np.uint32(DOCUMENTS % 7) * np.uint32(500_000_000)
    operands = [((2, 16, 4, 4), SEQUENCE), *QKV[1:], (ids[:, 16:], SEQUENCE), (ids, SEQUENCE)]
    Divided(attend, [*operands, (np.array([16, 3]), ROWS)], SEQUENCE).check("shard_map")


@crossed({"kv_heads": [1, 2], "implementation": ["xla", SHARDED]})
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_query_heads_stay_divided_beside_fewer_key_heads(way, kv_heads, implementation):
    by_head, keys = P("data", None, "x"), ((2, 6, kv_heads, 4), ROWS)

    def attend(q, k, v, sinks, **rest):
        dropout = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(1)}
        return dot_product_attention(q, k, v, sinks=sinks, **dropout, **rest)

    call = Divided(attend, [((2, 6, 12, 4), by_head), keys, keys, ((12,), P("x"))], by_head)
    found = collectives(call.check(way, implementation, axis_name=None))
    # Only gradients travel: the sinks' over "data", and those of the keys and the values.
    summed, gathered = [12, 96, 96], [96 * kv_heads] * 2
    assert found == {"all-reduce": summed} | ({"all-gather": gathered} if kv_heads > 1 else {})


@pytest.mark.parametrize(
    ("sizes", "batch", "queries", "axis_name", "kv_heads"),
    [
        pytest.param({"x": 8}, 2, 16, None, 8, id="an axis too long for the batch"),
        pytest.param({"x": 4, "data": 2}, 2, 16, None, 4, id="the same before the batch's"),
        pytest.param({"data": 2, "x": 4}, 8, 16, None, 4, id="the last of several"),
        pytest.param({"data": 8}, 8, 16, None, 2, id="the batch's only axis"),
        pytest.param({"x": 1, "data": 8}, 8, 16, None, 2, id="the same beside an idle one"),
        pytest.param({"data": 2, "x": 4}, 2, 16, "x", 2, id="the sequence's axis"),
        pytest.param({"x": 8}, 2, 1, None, 2, id="a cache"),
    ],
)
def test_the_key_heads_on_an_auto_mesh(sizes, batch, queries, axis_name, kv_heads):
    q, k = (jax.ShapeDtypeStruct((batch, *x, 4), "float32") for x in [(queries, 8), (16, 2)])
    with jax.set_mesh(cpu_mesh(AxisType.Auto, **sizes)):
        heads = jax.eval_shape(functools.partial(parse_heads, axis_name=axis_name), q, k, k)
    assert heads.key.shape[-2] == heads.value.shape[-2] == kv_heads


def test_an_eager_call_takes_numpy_keys_beside_divided_query_heads():
    q, k = random(0, (2, 5, 4, 4)), random(1, (2, 5, 2, 4))
    divided = jax.device_put(q, NamedSharding(cpu_mesh(AxisType.Explicit, x=4), P(None, None, "x")))
    expected = dot_product_attention(q, k, k, precision="highest")
    assert_trees_close(jax.device_get(dot_product_attention(divided, k, k)), expected)


def test_keys_alone_may_be_divided(implementation):
    def decode(*qkv, **rest):
        return sliding_window_attention(*qkv, window=(9, 0), query_offset=20, **rest)

    call = Divided(decode, [((2, 1, 4, 4), ROWS), *QKV[1:]], ROWS)
    call.check("explicit", SHARDED if implementation == "cuda" else "xla")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_kl_div_leaves_divided_classes_to_xla(axis_type):
    train = jax.jit(jax.grad(functools.partial(jax_ops.kl_div, log_target=True), (0, 1)))
    operands = random(0, (2, 3, 8)), random(1, (8,))
    assert "@jax_ops_kl_div" in lowered_for_a_gpu(train.trace(*operands))
    expected = train(*operands)
    with jax.set_mesh(cpu_mesh(axis_type, data=2, x=4)):
        placed = jax.device_put(operands, (CLASSES, P("x")))
        assert "@jax_ops_kl_div" not in lowered_for_a_gpu(train.trace(*placed))
        assert_trees_close(jax.device_get(train(*placed)), expected)
        assert collectives(train.lower(*placed).compile().as_text()) == {"all-reduce": [2 * 4]}


def _every_option(logits, labels, weights, **rest):
    options = {"label_smoothing": 0.1, "z_loss": 0.1, "logits_soft_cap": 2.0, "return_aux": True}
    return cross_entropy(logits, labels, weights=weights, reduction="none", **options, **rest)


def _distil(student, teacher, labels, *, beta, **rest):
    options = {"hard_weight": 0.2, "temperature": 2.0, "reduction": "none"}
    return jax_ops.distillation_loss(student, teacher, beta=beta, labels=labels, **options, **rest)


def _top_k(logits, log_probs, ids, labels, **rest):
    options = {"labels": labels, "hard_weight": 0.3, "beta": 0.5, "reduction": "none"}
    return jax_ops.top_k_distillation_loss(logits, log_probs, ids, **options, **rest)


# With the passes that are gathered, and the other sums: the label's logit and the results.
LOSSES = {
    "labels": (
        Divided(_every_option, [LOGITS, LABELS, (np.float32([[1, 2, 0], [1, 4, 3]]), ROWS)], ROWS),
        1,
        [12] * 5,
    ),
    "mixture": (
        Divided(functools.partial(_distil, beta=0.3), [LOGITS, LOGITS, LABELS], ROWS),
        2,
        [12] * 2,
    ),
    "list": (Divided(_top_k, [LOGITS, *LIST, LABELS], ROWS), 1, [12, 12, 36]),
    "reverse": (
        Divided(functools.partial(_distil, beta=1.0), [LOGITS, LOGITS, LABELS], ROWS),
        2,
        [12] * 2,
    ),
}


@crossed({"name": LOSSES, "way": WAYS})
def test_classes_cost_a_few_numbers_a_row(name, way):
    call, passes, sums = LOSSES[name]
    gathered = [MOMENTS] * passes
    traffic = {"all-reduce": sums + gathered}
    if way == "shard_map":
        traffic = {"all-reduce": sums, "all-gather": gathered}
    found = collectives(call.check(way))
    assert found == traffic if SHARDED else max(found["all-reduce"]) <= max(sums)


@crossed({"name": LOSSES, "way": WAYS[::-1], "implementation": ["xla", None]})
def test_classes_on_xla(name, way, implementation):
    call, _, sums = LOSSES[name]
    found = collectives(call.check(way, implementation))
    assert list(found) == ["all-reduce"] and max(found["all-reduce"]) <= max(sums)


@pytest.mark.parametrize("way", ["shard_map", "unchecked shard_map"])
def test_gradients_of_what_all_shares_have(way):
    def loss(logits, weights, temperature, **rest):
        options = {"weights": weights**2, "temperature": 1 + temperature**2}
        return cross_entropy(logits, [0, 19, 7], **options, **rest)

    Divided(loss, [((3, 20), P(None, "x")), ((3,), P()), ((), P())], P()).check(way, x=4)


def _on_four(function, *arrays):
    """With the last axis of the first array divided."""
    mesh = cpu_mesh(AxisType.Explicit, x=4)
    first = jax.device_put(arrays[0], NamedSharding(mesh, P(*[None] * (arrays[0].ndim - 1), "x")))
    return jax.device_get(jax.jit(function)(first, *arrays[1:]))


@pytest.mark.parametrize("implementation", [SHARDED, "xla"])
def test_special_rows_of_divided_classes(implementation):
    logits = np.full((5, 8), -np.inf, np.float32)
    logits[:, [3, 6]] = 3e7  # Two shares have nothing, and the others tie.
    logits[1] = np.nan
    labels, weights = np.array([6, 0, 8, 2**31 - 1, 0]), np.array([1.0, 0, 1, 1, 1])
    ids = np.array([[3, 0], [9, 9], [3, 8], [6, 6], [-1, 6]])

    def losses(x, labels, ids):
        options = {"weights": weights, "reduction": "none", "implementation": implementation}
        log_probs = np.float32([[-0.0, -np.inf]] * 4 + [[0.0, 0.0]])
        return (
            cross_entropy(x, labels, return_aux=True, **options),
            jax_ops.top_k_distillation_loss(x, log_probs, ids, **options),
        )

    (loss, aux), listed = _on_four(losses, logits, labels, ids)
    assert_close(loss, [np.log(2), 0, np.nan, np.nan, np.inf])
    assert aux.prediction.tolist() == [3, 0, 3, 3, 3]
    assert_close(listed, [np.log(2), 0, np.nan, np.nan, np.log(2)])


def test_second_derivatives_and_vmap_over_divided_classes():
    def curvature(x, implementation):
        def loss(x):
            row = functools.partial(cross_entropy, implementation=implementation)
            return jax.vmap(row)(x, np.array([1, 6])).sum()

        return jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())(x)

    x = random(0, (2, 8))
    expected = jax.jit(functools.partial(curvature, implementation="xla"))(x)
    with jax.set_mesh(cpu_mesh(AxisType.Explicit, x=4)):
        found = _on_four(functools.partial(curvature, implementation=SHARDED), x)
    assert_trees_close(found, expected)


def _linear(hidden, head, labels, **rest):
    options = {"label_smoothing": 0.1, "reduction": "none", "return_aux": True}
    return jax_ops.linear_cross_entropy(hidden, head, labels, chunk_size=3, **options, **rest)


def _linear_top_k(hidden, head, log_probs, ids, **rest):
    options = {"chunk_size": 3, "reduction": "none"}
    return jax_ops.linear_top_k_distillation_loss(hidden, head, log_probs, ids, **options, **rest)


@crossed({"target": ["labels", "list"], "way": WAYS})
def test_a_divided_head_is_never_gathered(target, way):
    loss, rest = (_linear, [LABELS]) if target == "labels" else (_linear_top_k, LIST)
    call = Divided(loss, [*MODEL, *rest], ROWS)
    sizes = sorted(size for sizes in collectives(call.check(way)).values() for size in sizes)
    # The gradients of the hidden states and of a share of the head are summed once.
    large = [size for size in sizes if size > 36]
    assert large == [3 * 6 * 4, 6 * 5 * 4] + [MOMENTS] * (SHARDED == "cuda")


@crossed({"way": WAYS[:2], "implementation": [SHARDED, "xla"], "chunk_size": [1, 1, 4]})
def test_each_device_chunks_its_own_rows(way, implementation, chunk_size):
    def loss(hidden, head, labels, axis_name=None, **rest):
        return jax_ops.linear_cross_entropy(hidden, head, labels, chunk_size=chunk_size, **rest)

    rows = P(("data", "x"))
    operands = [((8, 6, 3), rows), ((3, 16), P()), (np.arange(48).reshape(8, 6) % 17 - 1, rows)]
    program = Divided(loss, operands, P()).check(way, implementation)
    # The count of labels, the loss, and the head's gradient; and none of them in a loop.
    assert collectives(program) == {"all-reduce": [4, 4, 3 * 16 * 4]}
    assert collectives(program[program.index("\nENTRY ") :]) == collectives(program)


@crossed({"implementation": [SHARDED, "xla"], "reduction": ["mean", "none"]})
def test_the_rows_that_a_loss_divides_stay_whole_in_the_model(implementation, reduction):
    """Two tensor-parallel layers, beside a loss that also divides its rows along "x"."""

    def model(x, up, down, head, labels, axis_name=None, **rest):
        hidden = jax.lax.scan(lambda y, w: (y + jnp.tanh(y @ w[0]) @ w[1], None), x, (up, down))[0]
        loss = jax_ops.linear_cross_entropy(
            hidden, head, labels, chunk_size=4, reduction=reduction, **rest
        )
        return (loss * hidden[..., 0]).sum() if loss.ndim else loss

    layers = [((2, 3, 8), P(None, None, "x")), ((2, 8, 3), P(None, "x"))]
    labels = np.arange(48).reshape(8, 6) % 16, P("data")
    call = Divided(model, [((8, 6, 3), P("data")), *layers, ((3, 16), P()), labels], P())
    program = call.check("auto", implementation)
    in_layers = collectives(program[: program.index("\nENTRY ")])
    assert set(in_layers) == {"all-reduce"}
    # The hidden states' gradient, and any losses by row, return to the model's sharding.
    assert collectives(program)["all-gather"] == [4 * 6 * 4] * (reduction == "none") + [
        4 * 6 * 3 * 4
    ]


@pytest.mark.parametrize("spmd_axis_name", [None, "x"])
def test_mapped_linear_losses_keep_their_batch_divided(spmd_axis_name):
    def loss(hidden, head, axis_name=None, **rest):
        one = functools.partial(
            jax_ops.linear_cross_entropy, labels=np.arange(8), chunk_size=4, **rest
        )
        return jax.vmap(jax.jit(one), (0, None), spmd_axis_name=spmd_axis_name)(hidden, head)

    program = Divided(loss, [((4, 8, 3), P("x")), ((3, 8), P())], P("x")).check("auto", x=4)
    assert collectives(program) == {"all-reduce": [3 * 8 * 4]}


def _pool(*options, **keywords):
    return lambda x, **rest: avg_pool(x, *options, channels_last=True, **keywords, **rest)


# A device has 4 planes of 24 bytes. With the planes that go to a neighbour, and come back.
POOLS = {
    "disjoint": (_pool((2, 3)), []),
    "edges": (_pool((3, 2), (2, 1), 1, count_include_pad=False), [1]),
    "two-hops": (_pool((4, 1), 1, ((6, 3), (0, 0)), dilation=(3, 1)), [2, 3, 4]),
    "overhang": (_pool((3, 3), 2, ceil_mode=True), [1]),
}


@crossed({"name": POOLS, "way": WAYS, "implementation": [SHARDED, SHARDED, SHARDED, "xla"]})
def test_pooling_fetches_its_halo(name, way, implementation):
    pool, planes = POOLS[name]
    program = Divided(pool, [((2, 16, 3, 2), SEQUENCE)], SEQUENCE).check(way, implementation)
    assert collectives(program).pop("collective-permute", []) == sorted(24 * n for n in planes * 2)
    assert set(collectives(program)) <= {"collective-permute"}


@crossed({"stride": [1, 3], "way": WAYS[1::-1], "implementation": [SHARDED, "xla"]})
def test_pooling_with_uneven_results(stride, way, implementation):
    def pool(x, **rest):
        return jax_ops.avg_pool3d(x, (3, 1, 2), (stride, 1, 1), **rest)

    Divided(pool, [((2, 16, 3, 2), SEQUENCE)], SEQUENCE).check(way, implementation)


def _attend_to_self(x, **rest):
    return sliding_window_attention(x, x, x, **rest)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _attend_to_self(jnp.ones((8, 1, 4)), axis_name="y"), "axes of the mesh, ('x',)"),
        (lambda: _attend_to_self(jnp.ones((8, 1, 4)), axis_name=("x", "x")), "different axes"),
        (lambda: _attend_to_self(jnp.ones((8, 1, 4)), axis_name=0), "must be a string"),
        (lambda: _attend_to_self(jnp.ones((6, 1, 4)), axis_name="x"), "divide the 6 queries"),
        (lambda: cross_entropy(jnp.ones((2, 7)), [0, 1], axis_name="x"), "divide the 7 classes"),
        (
            lambda: jax.shard_map(
                lambda x: avg_pool(x, (3,), 1, axis_name="x"), in_specs=P("x"), out_specs=P("x")
            )(jnp.ones(16)),
            "4 shares of 4, a stride of 1 and 14 results",
        ),
    ],
)
def test_a_bad_axis_name(call, message):
    with (
        jax.set_mesh(cpu_mesh(AxisType.Auto, x=4)),
        pytest.raises((TypeError, ValueError), match=f"axis_name.*{re.escape(message)}"),
    ):
        jax.eval_shape(call)


def test_an_axis_name_needs_a_mesh():
    with pytest.raises(ValueError, match="axis_name 'x' needs a mesh"):
        avg_pool(jnp.ones(8), (2,), axis_name="x")


@pytest.mark.parametrize("name", LOSSES)
def test_the_passes_over_a_share_on_this_machines_kernels(name):
    """A mesh of one device, which a single GPU has too."""
    call = LOSSES[name][0]
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=jax.devices()[:1])
    share = functools.partial(call.function, axis_name="x", implementation="cuda")
    train = call.train(jax.shard_map(share, mesh=mesh, in_specs=P(), out_specs=P()))
    assert "all_moments" in jax.jit(train).lower(*call.arrays()).as_text()
    for results in kernel_results(train, *call.arrays()):
        assert_trees_close(results, call.expected)


def test_only_a_program_for_several_devices_loads_its_kernels_early():
    def is_preloaded(devices):
        x = jax.device_put(
            np.ones((4, 4), "f"), NamedSharding(cpu_mesh(AxisType.Auto, x=devices), P("x"))
        )
        pool = functools.partial(avg_pool, kernel_size=(2,), implementation="cuda")
        return "preload" in lowered_for_a_gpu(jax.jit(pool).trace(x))

    assert is_preloaded(2) and not is_preloaded(1)


@pytest.mark.skipif(HAS_GPU, reason="its processes run the emulator")
def test_two_processes_train_to_the_losses_of_one():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    processes = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("two_processes.py"), *arguments],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for arguments in ([], [port, "0"], [port, "1"])
    ]
    try:
        alone, *both = (
            json.loads(x.communicate(timeout=600)[0].splitlines()[-1]) for x in processes
        )
    finally:
        for process in processes:
            process.kill()
    assert alone[-1] < 0.7 * alone[0]
    assert_close(both, [alone] * 2, 2e-5)
