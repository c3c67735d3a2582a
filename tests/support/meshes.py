"""Runs a function on several CPU devices in each way that JAX has, and reads its collectives."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable

import jax
from harness import HAS_GPU, random
from jax.sharding import AxisType, NamedSharding
from operator_table import assert_trees_close

# The CPU devices run the emulator's handlers where there is no GPU.
SHARDED = None if HAS_GPU else "cuda"

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)


def collectives(program):
    """For each kind in a compiled program's text, the sorted bytes of the arrays that result."""
    found = collections.defaultdict(list)
    for types, kind in _COLLECTIVE.findall(program):
        for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types):
            found[kind].append(
                int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            )
    return {kind: sorted(sizes) for kind, sizes in found.items()}


def cpu_mesh(axis_type, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh((*sizes.values(),), (*sizes,), (axis_type,) * len(sizes), devices=devices)


@dataclasses.dataclass(frozen=True)
class Divided:
    """A call whose long axis lies along "x", and whose batch may lie along "data"."""

    function: Callable
    """Of the operands, `axis_name` and `implementation`."""
    operands: list
    """For each, a shape or an array, and its spec. Those with a shape get gradients."""
    result_specs: object

    def arrays(self):
        return [
            random(i, x, scale=0.7) if isinstance(x, tuple) else x
            for i, (x, _) in enumerate(self.operands)
        ]

    def train(self, function):
        """The results and the gradients."""
        learnt = [i for i, (x, _) in enumerate(self.operands) if isinstance(x, tuple)]

        def loss(*arrays):
            results = function(*arrays)
            floats = [x for x in jax.tree.leaves(results) if x.dtype.kind == "f"]
            return sum(jax.numpy.sin(x).sum() for x in floats), results

        return jax.grad(loss, learnt, has_aux=True) if learnt else function

    @functools.cached_property
    def expected(self):
        on_one = functools.partial(self.function, implementation="xla")
        return jax.jit(self.train(on_one))(*self.arrays())

    def check(self, way, implementation=SHARDED, axis_name="x", **sizes):
        """Compares with one device, and returns the compiled program's text."""
        mesh = cpu_mesh(
            AxisType.Explicit if way == "explicit" else AxisType.Auto,
            **sizes or {"data": 2, "x": 4},
        )
        specs = tuple(spec for _, spec in self.operands)
        function = functools.partial(
            self.function,
            axis_name=None if way == "explicit" else axis_name,
            implementation=implementation,
        )
        if way in ("shard_map", "unchecked shard_map"):
            function = jax.shard_map(
                function, in_specs=specs, out_specs=self.result_specs, check_vma=way == "shard_map"
            )
        with jax.default_matmul_precision("highest"):
            expected = self.expected
            with jax.set_mesh(mesh):
                placed = jax.device_put(self.arrays(), [NamedSharding(mesh, s) for s in specs])
                compiled = jax.jit(self.train(function)).lower(*placed).compile()
                assert_trees_close(jax.device_get(compiled(*placed)), expected)
        program = compiled.as_text()
        assert ('custom_call_target="jax_ops_' in program) == (implementation == "cuda")
        return program
