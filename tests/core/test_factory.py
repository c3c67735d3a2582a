"""Each rule that `Kernel` and `differentiable` give a primitive, on a toy with no handler.

Its reference runs in the handler's place. test_transforms.py runs the real kernels.
"""

import itertools
import re
import types
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import CPU, random
from operator_table import assert_trees_close, scalar, train

from jax_ops._core import extension
from jax_ops._core.buffers import Buffer
from jax_ops._core.gradient import differentiable, gradient_types
from jax_ops._core.primitive import Kernel


class Options(NamedTuple):
    gain: float = 2.0
    implementation: str | None = None


def plain(x, weight, gain=2.0):
    return gain * jnp.tanh(x) @ weight


class Operands(NamedTuple):
    x: Annotated[jax.Array, Buffer("i")]
    weight: Annotated[jax.Array, Buffer("io", shared=True)]


class Output(NamedTuple):
    y: Annotated[jax.Array, Buffer("o")]


class BackwardOperands(NamedTuple):
    operands: Operands
    y_grad: Annotated[jax.Array, Buffer("o")]


class Gradients(NamedTuple):
    x_grad: Annotated[jax.Array | None, Buffer("i", optional=True)] = None
    weight_grad: Annotated[jax.Array | None, Buffer("io", optional=True)] = None


def _forward_reference(options, operands, _):
    return Output(plain(*operands, options.gain))


def _backward_reference(options, inputs, _):
    return Gradients(
        *jax.vjp(lambda *x: plain(*x, options.gain), *inputs.operands)[1](inputs.y_grad)
    )


def _pullback(options, operands, cotangent, wanted):
    return BACKWARD(options, BackwardOperands(operands, cotangent.y), gradient_types(wanted))


FORWARD = Kernel("toy_forward", Output, _forward_reference)
WITH_PULLBACK = Kernel("toy_forward", Output, _forward_reference, pullback=_pullback)
BACKWARD = Kernel("toy_backward", Gradients, _backward_reference)


def _forward(options, operands, wanted):
    # Like the losses, it saves an array only for some sets of wanted gradients.
    extra = jnp.zeros_like(operands.weight) if "weight" in wanted else None
    return FORWARD(options, operands, {"y": "float32"}), (operands, extra)


def _backward(options, saved, cotangent, wanted):
    operands, extra = saved
    assert (extra is not None) == ("weight" in wanted)
    return _pullback(options, operands, cotangent, wanted)


_by_rules = differentiable(_forward, _backward)


def with_rules(x, weight):
    return _by_rules(Options(), Operands(x, weight)).y


def with_pullback(x, weight):
    return WITH_PULLBACK(Options(), Operands(x, weight), {"y": "float32"}).y


@pytest.fixture(params=[with_rules, with_pullback])
def toy(request):
    return request.param


def operands(*leading):
    return [jnp.asarray(random(i, (*leading, *shape))) for i, shape in enumerate([(3,), (3, 2)])]


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(CPU):
        yield


def compare(toy, transform, arguments):
    assert_trees_close(*(jax.jit(transform(f))(*arguments) for f in (toy, plain)))


def calls_on_a_gpu(function, *arguments, plan=("", "", [], [], [])):
    """The text of each custom call, given the handler's plan."""
    handlers = types.SimpleNamespace(plan=lambda *_: plan, describe_device=lambda _: (None, 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "_extensions", {"cuda": handlers})
        traced = jax.jit(lambda *x: function(*x)).trace(*arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"custom_call @toy_.*", text)


@pytest.mark.parametrize("inner", list(itertools.product((0, None), repeat=2)), ids=str)
def test_nested_vmap_with_every_mix_of_axes(toy, inner):
    outer = tuple(0 if axis is None else None for axis in inner)

    def mapped(function):
        return jax.vmap(jax.vmap(train(function), inner, axis_size=2), outer, axis_size=2)

    compare(toy, mapped, operands(2))
    assert len(calls_on_a_gpu(mapped(toy), *operands(2))) == 2


def test_a_shared_operand_is_not_copied_along_the_batch(toy):
    x, weight = operands(5)[0], operands()[1]
    (call,) = calls_on_a_gpu(jax.vmap(toy, (0, None)), x, weight)
    assert "(tensor<5x3xf32>, tensor<1x3x2xf32>)" in call


def test_options_and_buffer_names_become_attributes(toy):
    (call,) = calls_on_a_gpu(toy, *operands())
    assert all(x in call for x in ("gain = 2.0", 'operands = "x weight"', 'results = "y"'))


def test_jacobian_and_hessian(toy):
    compare(toy, lambda f: jax.jacrev(f, (0, 1)), operands())
    compare(toy, lambda f: jax.hessian(scalar(f), (0, 1)), operands())


def test_a_gradient_that_nobody_reads_is_dropped(toy):
    calls = calls_on_a_gpu(lambda *x: train(jax.jit(toy))(*x)[1][0], *operands())
    assert 'results = "x_grad"' in calls[-1]


@pytest.mark.parametrize("mapped", [False, True])
def test_asking_one_jitted_function_for_different_gradients(toy, mapped):
    """JAX reuses a forward rule that it traced earlier, with the residual tree of the latest."""
    wrap = jax.vmap if mapped else lambda f: f
    arguments = operands(*[2] * mapped)
    function = jax.jit(wrap(jax.jit(scalar(toy))))
    expected = jax.grad(lambda *x: wrap(scalar(plain))(*x).sum(), (0, 1))(*arguments)

    def direct(*x):
        return function(*x).sum()

    def scanned(*x):
        """Differentiates the cached function anew, by another route."""
        return jax.lax.scan(lambda *_: (jax.checkpoint(direct)(*x), None), 0.0, length=1)[0]

    for loss, wanted in [
        (direct, (0, 1)),
        (direct, (0,)),
        (scanned, (0, 1)),
        (direct, (1,)),
        (scanned, (0,)),
    ]:
        gradients = jax.jit(jax.grad(loss, wanted))(*arguments)
        assert_trees_close(gradients, [expected[i] for i in wanted])


def test_an_empty_batch_launches_nothing(toy):
    step = train(jax.vmap(toy, (0, None)))
    arguments = operands(0)[0], operands()[1]
    assert not calls_on_a_gpu(step, *arguments)
    np.testing.assert_array_equal(step(*arguments)[1][1], np.zeros((3, 2)))


def test_workspace_is_added_at_lowering(toy):
    plan = "", "", [], [("sums", "po", "int32")], [("p", 5, "io", 2)]
    (call,) = calls_on_a_gpu(jax.vmap(toy), *operands(7), plan=plan)
    assert 'results = "y sums"' in call
    assert "(tensor<7x2xf32>, tensor<7x8x2xi32>)" in call


@pytest.mark.parametrize("reasons", [("too large", ""), ("", "XLA is faster")])
def test_a_plan_can_leave_the_call_to_xla(toy, reasons):
    assert not calls_on_a_gpu(toy, *operands(), plan=(*reasons, [], [], []))


def test_an_obstacle_found_at_lowering_raises_for_cuda():
    def forced(*x):
        return FORWARD(Options(implementation="cuda"), Operands(*x), {"y": "float32"})

    assert calls_on_a_gpu(forced, *operands(), plan=("", "XLA is faster", [], [], []))
    with pytest.raises(ValueError, match="cannot run toy_forward: too large"):
        calls_on_a_gpu(forced, *operands(), plan=("too large", "", [], [], []))


def test_a_pullback_leaves_forward_mode():
    compare(with_pullback, lambda f: jax.jacfwd(jax.jacfwd(f, (0, 1)), 0), operands())
    compare(with_pullback, lambda f: lambda *x: jax.linearize(f, *x)[1](*x), operands())
