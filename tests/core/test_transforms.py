"""Every operator under JAX's transforms: the kernels must give what plain jax.numpy gives."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import HAS_GPU, assert_same_bits, lowered_for_a_gpu
from jax.experimental.compilation_cache import compilation_cache
from operator_table import (
    OPERATORS,
    assert_trees_close,
    each_family,
    each_rule,
    for_operators,
    scalar,
    train,
)

import jax_ops
from jax_ops._core import extension

CACHE_OPTIONS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")


def compare(transform, operator, operands, implementation="cuda"):
    """Returns the lowered program of the kernels."""
    lowered = jax.jit(transform(operator.using(implementation))).lower(*operands)
    assert_trees_close(
        lowered.compile()(*operands), jax.jit(transform(operator.using("xla")))(*operands)
    )
    return lowered.as_text()


def launches(text):
    return len(re.findall(r"custom_call @jax_ops_", text))


@each_family
@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_eager_calls(operator, implementation):
    operands = operator.operands()
    assert_trees_close(
        train(operator.using(implementation))(*operands), train(operator.using("xla"))(*operands)
    )


@for_operators(*OPERATORS) if HAS_GPU else each_rule
def test_nested_vmap_is_one_launch(operator):
    """The outer map takes axis 1 of the first operand, and the inner axis 0 of the last."""
    count = len(operator.shapes)
    inner, outer = (None,) * (count - 1) + (0,), (1,) + (None,) * (count - 1)
    operands = operator.operands()
    operands[-1] = operator.operands(3)[-1]
    operands[0] = jnp.stack([operands[0], operands[0] + 1], 1)
    mapped = jax.vmap(jax.vmap(operator.using("cuda"), inner), outer)
    assert launches(jax.jit(mapped).lower(*operands).as_text()) == operator.launches
    compare(lambda f: train(jax.vmap(jax.vmap(f, inner), outer)), operator, operands)


def test_vmap_of_the_last_operand_alone(operator):
    """test_factory.py has every mix of axes. Kernels read some unmapped operands in place."""
    axes = (None,) * (len(operator.shapes) - 1) + (0,)
    operands = [*operator.operands()[:-1], operator.operands(2)[-1]]
    compare(lambda f: jax.vmap(train(f), axes), operator, operands)


@each_family
def test_vmap_of_grad(operator):
    axes = (0,) + (None,) * (len(operator.shapes) - 1)
    compare(
        lambda f: jax.vmap(train(f), axes),
        operator,
        [operator.operands(3)[0], *operator.operands()[1:]],
    )


@each_rule
def test_second_derivatives(operator):
    def both_ways(function):
        def run(*operands):
            gradient = jax.grad(lambda x: scalar(function)(*x))
            forward = jax.jvp(gradient, (operands,), (operands,))[1]
            reverse = jax.grad(lambda x: sum(jnp.square(g).sum() for g in gradient(x)))(operands)
            return forward, reverse

        return run

    compare(both_ways, operator, operator.operands())


@each_rule
def test_forward_mode_on_xla(operator):
    operands, tangents = tuple(operator.operands()), tuple(operator.operands(seed=7))
    slope = jax.jit(functools.partial(jax.jvp, scalar(operator.using("xla"))))(operands, tangents)[
        1
    ]
    gradients = jax.jit(train(operator.using("cuda")))(*operands)[1]
    terms = np.concatenate([np.ravel(g * t) for g, t in zip(gradients, tangents, strict=True)])
    assert abs(slope - terms.sum()) <= 2e-5 * np.abs(terms).sum()


@pytest.mark.parametrize(
    ("names", "forwards"), [((), 2), (("jax_ops_attention_out", "jax_ops_attention_lse"), 1)]
)
def test_saving_attentions_results_spares_a_second_forward(names, forwards):
    operator, policy = OPERATORS["attention"], jax.checkpoint_policies.save_only_these_names(*names)

    def checkpointed(function):
        return train(jax.checkpoint(scalar(function), policy=policy))

    jaxpr = jax.make_jaxpr(checkpointed(operator.using("cuda")))(*operator.operands())
    assert str(jaxpr).count("jax_ops_attention_forward_v1") == forwards
    compare(checkpointed, operator, operator.operands())


@each_family
def test_checkpoint_inside_scan(operator):
    def scanned(function):
        step = jax.checkpoint(scalar(function))
        return train(
            lambda *stacks: (
                jax.lax.scan(lambda total, x: (total + step(*x), None), 0.0, stacks)[0] / 100
            )
        )

    compare(scanned, operator, operator.operands(2))


@each_rule
def test_asking_one_jitted_function_for_different_gradients(operator):
    """A forward rule must save the same tree whatever is wanted; test_factory.py says why."""
    operands = operator.operands()
    every = tuple(range(len(operands)))
    plain = jax.jit(scalar(operator.using("cuda")))
    expected = jax.jit(jax.grad(scalar(operator.using("xla")), every))(*operands)

    def scanned(*x):
        """Differentiates the cached function anew, by another route."""
        return jax.lax.scan(lambda *_: (jax.checkpoint(plain)(*x), None), 0.0, length=1)[0]

    for loss, wanted in [(plain, every), (plain, every[:1]), (scanned, every), (plain, every[-1:])]:
        assert_trees_close(
            jax.jit(jax.grad(loss, wanted))(*operands), [expected[i] for i in wanted]
        )


def test_an_unwanted_gradient_is_not_computed(operator):
    first, *rest = operator.operands()
    step = jax.checkpoint(scalar(jax.jit(operator.using("cuda"))))
    text = jax.jit(jax.grad(step)).lower(first, *rest).as_text()
    computed = {
        name for names in re.findall(r'results = "([\w ]*)"', text) for name in names.split()
    }
    assert len({name for name in computed if name.endswith("_grad")}) == 1


def test_lowering_for_a_gpu_holds_kernels_and_for_a_tpu_none(operator):
    function, shapes = operator.using(None), operator.shapes
    if getattr(operator.function, "func", None) is jax_ops.batch_fc:  # So few rows are left to XLA.
        shapes = [(4096, *shapes[0][1:]), *shapes[1:]]
    traced = jax.jit(train(function)).trace(*(jax.ShapeDtypeStruct(x, "float32") for x in shapes))
    assert launches(lowered_for_a_gpu(traced)) > 0
    assert launches(traced.lower(lowering_platforms=("tpu",)).as_text()) == 0


@each_family
def test_export_round_trip(operator):
    operands, function = operator.operands(), jax.jit(train(operator.using("cuda")))
    targets = set(
        re.findall(r"custom_call @(jax_ops_\w+_v\d+)", function.lower(*operands).as_text())
    )
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    assert_trees_close(
        jax.export.export(function, disabled_checks=checks)(*operands).call(*operands),
        function(*operands),
    )


def test_an_install_without_kernels_says_so_on_a_gpu(monkeypatch):
    monkeypatch.setattr(extension, "_extensions", {})
    monkeypatch.setattr(extension, "_load_error", ModuleNotFoundError("jax_ops._cuda"))
    traced = jax.jit(lambda x: jax_ops.kl_div(x, x)).trace(jnp.ones(13))
    with pytest.warns(RuntimeWarning, match="installed without its kernels"):
        assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_kernels_that_do_not_load_are_an_error(monkeypatch):
    monkeypatch.setattr(extension, "_extensions", {})
    monkeypatch.setattr(extension, "_load_error", ImportError("undefined symbol"))
    for implementation, platform, message in [
        (None, "cuda", "could not be loaded"),
        ("cuda", "cpu", "needs an NVIDIA GPU"),
    ]:
        traced = jax.jit(lambda x, i=implementation: jax_ops.kl_div(x, x, implementation=i)).trace(
            jnp.ones(11)
        )
        with pytest.raises(RuntimeError, match=message):
            traced.lower(lowering_platforms=(platform,))


@each_family
def test_threads_and_donated_operands(operator):
    operands = operator.operands()
    expected = jax.jit(train(operator.using("xla")))(*operands)
    step = jax.jit(train(operator.using("cuda")), donate_argnums=range(len(operands)))
    step = step.lower(*operands).compile()
    with ThreadPoolExecutor(4) as pool:
        first, *rest = pool.map(lambda _: jax.device_get(step(*operator.operands())), range(12))
    assert_trees_close(first, expected)
    for results in rest:
        assert_same_bits(results, first)


def test_an_empty_batch(operator):
    results = jax.jit(jax.vmap(train(operator.using("cuda"))))(*operator.operands(0))
    assert [x.shape for x in jax.tree.leaves(results)] == [
        (0,),
        *((0, *s) for s in operator.shapes),
    ]


def test_an_empty_batch_gives_unmapped_operands_zero_gradients(operator):
    first, *rest = operator.operands(0)[0], *operator.operands()[1:]
    step = train(jax.vmap(operator.using("cuda"), (0, *[None] * len(rest))))
    value, gradients = jax.jit(step)(first, *rest)
    assert value == 0
    for gradient, x in zip(gradients, (first, *rest), strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(x), strict=True)


@pytest.fixture
def cache_hits(tmp_path):
    """Turns on the persistent compile cache, and lists its hits."""
    hits = []

    def listen(event, **_):
        hits.extend([event] if event.endswith("/cache_hits") else [])

    before = {name: getattr(jax.config, name) for name in CACHE_OPTIONS}
    for name, value in zip(CACHE_OPTIONS, (str(tmp_path), 0.0), strict=True):
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    jax.monitoring.register_event_listener(listen)
    yield hits
    jax.monitoring.unregister_event_listener(listen)
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@for_operators("kl_div")
def test_the_persistent_compile_cache(operator, cache_hits):
    operands = jax.block_until_ready(operator.operands())
    cache_hits.clear()
    first, second = (jax.jit(train(operator.using("cuda")))(*operands) for _ in range(2))
    assert len(cache_hits) == 1
    assert_same_bits(first, second)


@pytest.mark.parametrize(
    ("after", "dtype", "results"),
    [
        (lambda loss: loss + 3, "bfloat16", ["hard student_grad"]),
        (lambda loss: loss / 8, "bfloat16", ["hard peak mass", "student_grad"]),
        (lambda loss: loss, "float16", ["hard peak mass", "student_grad"]),
        (lambda loss: loss / 8, "float16", ["hard peak mass", "student_grad"]),
    ],
    ids=["unscaled", "scaled", "float16", "scaled float16"],
)
def test_a_loss_writes_its_gradient_once_and_early_if_it_can(after, dtype, results):
    def loss(x):
        return after(jax_ops.cross_entropy(x, [1], implementation="cuda"))

    program = jax.jit(jax.value_and_grad(loss)).lower(jnp.zeros((1, 4), dtype)).as_text()
    assert re.findall(r'results = "([\w ]*)"', program) == results
    assert program.count("student_grad") == 1
