"""Every operator divided among devices must give what it gives on one."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import HAS_GPU, random
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import Divided, cpu_mesh
from operator_table import (
    BY_INSTANCES,
    OPERATORS,
    Operator,
    assert_trees_close,
    each_family,
    each_rule,
    scalar,
    train,
)

import jax_ops

# Eight CPU devices, which run the emulator's handlers where there is no GPU.
SHARDED = None if HAS_GPU else "cuda"
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


def check_sharded_jit(operator, axis_types, devices, implementation=SHARDED):
    """Returns the compiled program for each type of axis."""
    operands, programs = operator.operands(), []
    expected = jax.jit(train(operator.using("xla")))(*operands)
    for axis_type in axis_types:
        mesh = jax.make_mesh((devices,), ("x",), (axis_type,), devices=jax.devices("cpu")[:devices])
        placed = [
            jax.device_put(x, NamedSharding(mesh, s))
            for x, s in zip(operands, operator.specs(), strict=True)
        ]
        with jax.set_mesh(mesh):
            compiled = jax.jit(train(operator.using(implementation))).lower(*placed).compile()
            results = jax.device_get(compiled(*placed))
        assert_trees_close(results, expected)
        programs.append(compiled.as_text())
    return programs


def assert_gathers_nothing(programs, kernel):
    if HAS_GPU:
        pytest.skip("the values agree; the program for mock GPUs shows what the kernels gather")
    for program in programs:
        assert f'custom_call_target="{kernel}' in program
        assert "all-gather" not in program


def test_sharded_jit_gathers_nothing(operator):
    programs = check_sharded_jit(operator, AXIS_TYPES, 4)
    assert_gathers_nothing(programs, "jax_ops_")


def test_an_explicit_mesh_may_divide_any_axis(operator, implementation):
    """It refuses a wrong sharding as it traces, in the branches of every platform."""
    mesh, shapes = cpu_mesh(AxisType.Explicit, x=2), operator.shapes
    alone = [
        [axis if j == i else None for j in range(len(shapes))]
        for i, shape in enumerate(shapes[:2])
        for axis, size in enumerate(shape)
        if size % 2 == 0
    ]
    for axes in [operator.axes, *alone]:
        specs = dataclasses.replace(operator, axes=axes).specs()
        operands = [
            jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))
            for shape, spec in zip(shapes, specs, strict=True)
        ]
        with jax.set_mesh(mesh):
            gradients = jax.eval_shape(train(operator.using(implementation)), *operands)[1]
        for gradient, operand in zip(gradients, operands, strict=True):
            assert gradient.sharding.spec == jax.typeof(operand).sharding.spec


@pytest.mark.parametrize(
    "name", ["attention", "attention-by-heads", "packed-attention", "batch_fc", "ensemble"]
)
def test_xlas_form_gathers_nothing(name):
    (program,) = check_sharded_jit(OPERATORS[name], [AxisType.Explicit], 4, "xla")
    assert "all-gather" not in program


@pytest.mark.parametrize("shared", [[0], [1, 2]], ids=["queries", "keys"])
def test_the_gradient_of_heads_that_the_batch_shares_is_summed_in_place(shared):
    def attend(*qkv, axis_name=None, **rest):
        return jax_ops.dot_product_attention(*qkv, **rest)

    def call(spec):
        own = (4, 6, 4, 4), P("data")
        return Divided(attend, [((6, 4, 4), spec) if i in shared else own for i in range(3)], P())

    assert "all-gather" not in call(P()).check("explicit", data=4)
    call(P(None, "data")).check("explicit", data=4)  # The batch has the first claim to this axis.


def test_a_shared_input_beside_divided_outputs():
    layers = OPERATORS["batch_fc-by-slots-with-a-shared-x"]
    check_sharded_jit(dataclasses.replace(layers, axes=[None, 2, 1]), [AxisType.Explicit], 2)


@pytest.mark.parametrize("operator", BY_INSTANCES.values(), ids=BY_INSTANCES)
def test_sharded_instances_gather_nothing(operator):
    programs = check_sharded_jit(operator, AXIS_TYPES, 8)
    assert_gathers_nothing(programs, "jax_ops_batch_fc_backward")


def attend_with_bias(q, bias, implementation, axis_name=None):
    return jax_ops.dot_product_attention(q, q, q, bias, implementation=implementation)


@pytest.mark.parametrize(
    ("way", "batch", "heads", "local_bias"),
    [
        ("explicit", 6, "x", "1,1,2"),
        ("explicit", 6, None, "1,1"),
        ("auto", 12, "x", "2,1,2"),
        ("auto", 6, "x", "3,2"),
    ],
)
def test_the_copies_of_a_bias_that_sequences_and_heads_share(way, batch, heads, local_bias):
    """The axes before its own are the batch, which may be folded in two, and any key heads."""

    spec = P("data", None, heads)
    operands = [((batch, 7, 4, 4), spec), (random(1, (7, 7)), P())]
    program = Divided(attend_with_bias, operands, spec).check(way, data=2, x=2)
    assert_gathers_nothing([program], "jax_ops_attention_backward")
    assert set(re.findall(r"custom-call.*f32\[([\d,]+),7,7\]", program)) == {local_bias}


@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_the_gradient_of_a_bias_that_a_folded_batch_shares(way):
    spec = P("data", None, "x")
    operands = [((12, 7, 2, 4), spec), ((2, 7, 7), P("x"))]
    program = Divided(attend_with_bias, operands, spec).check(way, data=2, x=2)
    assert_gathers_nothing([program], "jax_ops_attention_backward")


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_the_collectives_of_programs_for_eight_gpus():
    """In a process of its own, since JAX must be told of the mock devices before it starts."""
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("mock_topology.py")],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert done.returncode == 0, done.stdout + done.stderr


@each_rule
def test_shard_map(operator):
    check_shard_map(operator, SHARDED or "xla")


@each_family
def test_shard_map_where_xla_stands_in_for_the_kernels(operator):
    check_shard_map(operator, None)


def check_shard_map(operator, implementation):
    operands, specs = operator.operands(), operator.specs()
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])

    def sharded(implementation):
        def local(*shards):
            return jax.lax.psum(scalar(operator.using(implementation))(*shards), "x")

        return jax.jit(
            jax.value_and_grad(
                lambda x: jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())(*x)
            )
        )

    def one_device(operands):
        pieces = [
            [x] * 4 if a is None else jnp.split(x, 4, a)
            for x, a in zip(operands, operator.axes, strict=True)
        ]
        return sum(scalar(operator.using("xla"))(*shards) for shards in zip(*pieces, strict=True))

    assert_trees_close(
        sharded(implementation)(jax.device_get(operands)),
        jax.jit(jax.value_and_grad(one_device))(operands),
    )


def test_replicated_weight_under_shard_map():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "x"), P()), out_specs=P())
    def loss(x, weight):
        return jax.lax.psum(jax_ops.batch_fc(x, weight, implementation=SHARDED).sum(), "x")

    assert jax.jit(jax.grad(loss, 1))(np.float32([[[1], [2]]]), np.float32([[[3]]])) == 3


@each_family
def test_uneven_shards(operator):
    """Three devices, so that the partitioner pads what it hands to the kernels."""
    operands = operator.operands()
    mesh = jax.make_mesh((3,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:3])

    def constrained(*arrays):
        arrays = map(jax.lax.with_sharding_constraint, arrays, operator.specs())
        return operator.using(SHARDED)(*arrays)

    expected = jax.jit(train(operator.using("xla")))(*operands)
    with jax.set_mesh(mesh):
        results = jax.device_get(jax.jit(train(constrained))(*jax.device_get(operands)))
    assert_trees_close(results, expected)


@pytest.mark.parametrize(
    ("name", "axes", "devices"),
    [
        ("distillation", [1, 1], 5),
        ("kl_div", [1, 1], 5),
        ("linear-distillation", [None, 1, None, 1], 5),
        ("attention", [1, 1, 1, None], 3),
    ],
    ids=["vocabulary", "classes", "heads'-vocabulary", "sequence"],
)
def test_an_axis_that_the_kernel_needs_whole(name, axes, devices):
    operator = dataclasses.replace(OPERATORS[name], axes=axes)
    with jax.default_matmul_precision("highest"):
        check_sharded_jit(operator, AXIS_TYPES, devices)


@pytest.mark.parametrize("implementation", ["xla", SHARDED])
def test_attentions_options_need_not_be_sharded_as_its_batch_is(implementation):
    def attend(x, **rest):
        ids = jnp.array([3, 3, 4, 4, 4, 1], jnp.uint32) * 10**9
        options = {"segment_ids": ids, "query_offset": 1, "scale": x.mean(), "precision": "highest"}
        return jax_ops.sliding_window_attention(x, x, x, **options, **rest)

    operator = Operator(attend, [(4, 6, 2, 4)], [0])
    check_sharded_jit(operator, [AxisType.Explicit], 2, implementation)


@pytest.mark.parametrize("axis", [0, None], ids=["divided", "whole"])
def test_a_decode_whose_workspace_was_sized_for_one_devices_share(axis):
    """A fifth of the batch takes as many pieces as the whole, and has room for them."""

    def decode(*qkv, **rest):
        options = {"window": (None, 0), "query_offset": 590, "precision": "highest"}
        return jax_ops.sliding_window_attention(*qkv, **options, **rest)

    operator = Operator(decode, [(65, 1, 1, 4), *[(65, 600, 1, 4)] * 2], [axis] * 3)
    mesh = jax.make_mesh((5,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:5])
    placed = jax.device_put(operator.operands(), NamedSharding(mesh, operator.specs()[0]))
    assert_trees_close(*(jax.jit(operator.using(name))(*placed) for name in (SHARDED, "xla")))
