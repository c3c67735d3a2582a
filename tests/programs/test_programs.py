"""The two command-line programs, and the package around them."""

import dataclasses
import json
import re
import subprocess
import sys

import jax
import pytest
from harness import HAS_GPU

import jax_ops
from jax_ops._demo import checks
from jax_ops._demo import run as demo
from jax_ops.bench import _measure, _report, _steps, _timing, _workloads
from jax_ops.bench.__main__ import main as bench
from jax_ops.bench._case import Case

SMALL_WORKLOADS = {
    "attention": {
        "batch": 1,
        "tokens": 40,
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 8,
        "window": [5, 2],
    },
    "decode": {"batch": 2, "keys": 64, "heads": 2, "kv_heads": 1, "head_dim": 16},
    "kl_div": {"rows": 4, "classes": 9},
    "distillation_loss": {"rows": 4, "classes": 9, "beta": 0.5, "labelled": True},
    "linear_distillation_loss": {"rows": 4, "classes": 9, "student_width": 3, "teacher_width": 5},
    "loss": {"rows": 4, "classes": 9, "listed": 3, "options": True},
    "avg_pool3d": {
        "batch": 1,
        "channels": 2,
        "volume": [4, 6, 6],
        "kernel": [3] * 3,
        "stride": [2] * 3,
        "padding": [1] * 3,
        "layout": "NDHWC",
        "ceil_mode": True,
    },
    "pooling": {"shape": [2, 9, 8, 3], "window": [9, 8]},
    "batch_fc": {"slots": 2, "instances": 5, "in_dim": 3, "out_dim": 4},
    "ensemble_reduce": {"models": 5, "logits": 70, "lengths": "zipf"},
}


def test_the_demo_trains_and_says_where():
    done = subprocess.run([sys.executable, "-m", "jax_ops"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All checks passed" in done.stdout
    assert "linear_distillation_loss" in done.stdout
    assert ("it ran on XLA" in done.stdout) != HAS_GPU


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x + 1, lambda x: 2 * x - jax.lax.stop_gradient(x)],
    ids=["value", "gradient"],
)
def test_the_demo_fails_when_an_operator_is_wrong(wrong, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jax_ops"])
    monkeypatch.setattr(demo, "_check_training", lambda *_: [])
    right = checks.CHECKS["kl_div"]
    check = dataclasses.replace(right, ours=lambda x, t: right.ours(wrong(x), t))
    monkeypatch.setattr(checks, "CHECKS", {"kl_div": check})
    assert demo.main() == 1
    assert "FAILED: kl_div" in capsys.readouterr().out


@pytest.fixture
def no_timer(monkeypatch):
    """CUPTI needs a GPU, and tests do not judge speed."""
    monkeypatch.setattr(_timing, "microseconds", lambda *_, **__: 2.0)
    monkeypatch.setattr(_timing, "RUNS", 1)
    monkeypatch.setattr(_timing, "bytes_per_microsecond", lambda: 1e3)
    monkeypatch.setattr(_timing, "flops_per_microsecond", lambda _: 1e6)
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.parametrize("family", SMALL_WORKLOADS)
def test_the_benchmarks_peers_compute_the_same_thing(no_timer, family, tmp_path):
    workload = _workloads.Workload(
        f"{family}/small", SMALL_WORKLOADS[family] | {"dtype": "float32"}, (1.5, None)
    )
    rows = list(_measure.measure(workload))
    for row in rows:
        assert not [name for name in row.skipped if name.startswith(("XLA", "jax_ops"))], (
            row.skipped
        )
    assert "1.5 (short)" in _report.table(rows)
    _report.write_json(rows, tmp_path / "rows.json")
    written = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["speedup"] for row in written] == [1] * (1 if family == "decode" else 2)
    _report.write_plot(rows, tmp_path / "rows.png")
    assert (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("attention", {"form": "documents", "window": [5, 0]}),
        ("attention", {"form": "sinks-documents", "window": [5, 0]}),
        ("distillation_loss", {"beta": 0.0, "labelled": False}),
        ("attention", {"form": "sharded-decode", "tokens": 120, "window": [5, 0]}),
        ("attention", {"form": "share", "window": [5, 0]}),
        ("decode", {"ragged": True, "as_jax_nn": True}),
        ("decode", {"ragged": True, "page": 16, "left": 20, "tokens": 2}),
        ("decode", {"page": 32, "cache": "float8_e4m3fn", "dtype": "bfloat16"}),
        ("decode", {"page": 16, "tokens": 30, "prefill": True}),
        ("distillation_loss", {"beta": 1.0}),
        ("distillation_loss", {"labelled": False, "vmap": 2, "reduction": "sum"}),
        ("batch_fc", {"vmap": 2}),
        ("batch_fc", {"shared": True, "dtype": "bfloat16", "parameter_dtype": "float32"}),
        ("batch_fc", {"shared": True, "slot_axis": 1, "activation": "tanh"}),
        ("loss", {"width": 3, "tied": True, "per_row": True, "options": False}),
        ("loss", {"width": 3, "bias": True, "weighted": True}),
        ("loss", {"aux": True, "options": False}),
        ("loss", {"aux": True, "options": False, "width": 3, "per_row": True}),
        ("loss", {"teacher": "top-k"}),
        ("loss", {"teacher": "top-k", "beta": 1.0, "listed": 1}),
        ("loss", {"teacher": "top-k", "beta": 0.5, "renormalize": True, "width": 3, "bias": True}),
        ("loss", {"teacher": "dense", "width": 3, "teacher_width": 2, "bias": True}),
        (
            "loss",
            {"teacher": "dense", "width": 3, "teacher_width": 2, "tied": True, "scaled": True},
        ),
        ("kl_div", {"where": "rows"}),
        ("pooling", {"window": [], "output": [4, 3], "channels_last": False}),
        ("pooling", {"window": [3, 2], "padding": 1, "dilation": 2, "count_include_pad": False}),
        *[("ensemble_reduce", {"offsets": x}) for x in (True, "gaps", "shuffled", "overlapping")],
    ],
    ids=str,
)
def test_the_benchmarks_other_forms(no_timer, family, change):
    parameters = SMALL_WORKLOADS[family] | {"dtype": "float32"} | change
    for row in _measure.measure(_workloads.Workload(f"{family}/small", parameters)):
        assert "jax_ops" in row.times
        assert not [name for name in row.skipped if name.startswith("XLA")], row.skipped
        is_too_small = family in ("batch_fc", "pooling")
        assert row.ran_on_xla != (HAS_GPU and not is_too_small)


@pytest.mark.parametrize(
    "options",
    [
        {"padded": True, "bias": True, "causal": False},
        {"dense_mask": True},
        {"dropout": 0.5},
        {"dropout": 0.5, "padded": True, "causal": False},
        {"value_dim": 4},
        {"documents": 70, "tokens": 150},
        {"form": "portable", "options": ["cap", "sinks"], "padded": True},
        {"form": "portable", "options": ["ranges"], "documents": 70, "tokens": 150},
        {"form": "portable", "dense_mask": True},
    ],
    ids=str,
)
def test_the_benchmarks_attention_layers(no_timer, options):
    shape = {"batch": 2, "tokens": 16, "heads": 2, "kv_heads": 1, "head_dim": 8, "dtype": "float32"}
    for row in _measure.measure(_workloads.Workload("attention/small", shape | options)):
        assert {"jax_ops", "XLA"} <= set(row.times), row.skipped
        assert "unexpected keyword" not in row.skipped.get("cuDNN", "")


@pytest.mark.hopper
@pytest.mark.parametrize(("form", "folder"), [("plain", "sm90"), ("portable", "sm80")])
def test_a_portable_row_runs_the_portable_kernels(no_timer, planned, form, folder):
    shape = {"batch": 1, "tokens": 70, "heads": 1, "kv_heads": 1, "head_dim": 8, "form": form}
    with jax_ops.default_implementation("cuda"):
        row = next(
            _measure.measure(_workloads.Workload("attention/small", shape | {"dtype": "float16"}))
        )
    assert "jax_ops" in row.times
    assert {name.split("/")[0] for name in planned} == {folder}


@pytest.mark.parametrize("family", ["layer", "pooling", "batch_fc", "ensemble_reduce"])
def test_a_sweep_has_40_different_points(family):
    assert len({str(w.parameters) for w in _workloads.select([f"{family}-sweep"])}) >= 40


def test_rows_that_say_nothing_of_the_kernels_are_marked_and_not_drawn(tmp_path):
    def row(name, peers, **rest):
        return _measure.Row(name, "train", 1, None, dict.fromkeys(["jax_ops", *peers], 1), **rest)

    rows = [
        row("fair", ["FA3", "XLA"], weak_peers=["XLA"]),
        row("weak", ["XLA"], weak_peers=["XLA"]),
        row("fallback", ["XLA"], ran_on_xla=True),
    ]
    cells = [line.split("|")[6].strip() for line in _report.table(rows).splitlines()[2:5]]
    assert cells == ["1.00", "1.00 (no serious peer)", "1.00 (ran on XLA)"]
    _report.write_plot(rows, tmp_path / "rows.svg")
    chart = (tmp_path / "rows.svg").read_text()
    assert [r.workload for r in rows if f"<!-- {r.workload} -->" in chart] == ["fair"]


def test_a_crowded_chart_has_the_steps_and_then_each_familys_range(tmp_path):
    def row(name, mode, speedup):
        return _measure.Row(name, mode, 1, None, {"jax_ops": 1, "XLA": speedup})

    rows = [row(f"loss/{n}", "train", n / 10) for n in range(5, 30)] + [row("step/a", "step", 1.2)]
    _report.write_plot(rows, tmp_path / "rows.svg")
    texts = re.findall(r"<!-- (step/a|loss.*|\d\.\d\d.*) -->", (tmp_path / "rows.svg").read_text())
    assert texts == ["1.20", "0.50 to 2.90", "step/a", "loss"]


ROWS = {"batch": 2, "tokens": 16, "dtype": "bfloat16"}
DECODER = ROWS | {"layers": 1, "width": 16, "inner_width": 8, "classes": 50}
DECODER |= {"heads": 2, "kv_heads": 1, "head_dim": 8}
SMALL_STEPS = [
    ROWS | {"model": "distillation", "width": 64, "classes": 50, "layers": [1, 1], "window": 3},
    ROWS | {"model": "attention_block", "width": 8, "heads": 2, "kv_heads": 1, "window": 3},
    ROWS | {"model": "encoder", "batch": 8, "layers": 1, "width": 16, "heads": 2, "classes": 50},
    DECODER | {"model": "language_model", "window": 3},
    DECODER | {"model": "language_model", "listed": 3},
    DECODER | {"model": "generation", "new_tokens": 3},
    CORRELATION := {"model": "local_correlation", "volume": [6, 7, 8], "window": 3, "dtype": "f"},
]


def measure_step(parameters):
    return _steps.measure(_workloads.Workload("step/small", parameters), most_steps=5)


@pytest.mark.parametrize("parameters", SMALL_STEPS, ids=lambda x: x["model"])
def test_a_whole_step_learns_what_its_peer_does(no_timer, parameters):
    row = measure_step(parameters)
    assert set(row.skipped) <= {"Tokamax"}, row.skipped
    assert len(row.losses["jax_ops"]) == 5
    first, *others = (x for name, x in row.losses.items() if "seed 1" not in name)
    for curve in others:
        assert curve == pytest.approx(first, rel=0.03)
    assert "| step | -" in _report.table([row])


def test_a_step_that_learns_something_else_is_not_timed(no_timer, monkeypatch):
    monkeypatch.setattr(jax_ops, "avg_pool3d", lambda x, **_: x)
    assert "loss curve differs" in measure_step(CORRELATION).skipped["jax_ops"]


def measure_toy(monkeypatch, second_peer, ours, **options):
    """The two curves are such multiples of the first peer's."""

    def loss(factor):
        return lambda weights, *_: factor * weights["x"]

    peers = {"first": loss(1.0), "second": loss(second_peer)}
    model = _steps.Model(
        {"x": jax.numpy.ones(())}, {}, lambda _: None, loss(ours), peers, **options
    )
    monkeypatch.setitem(_steps.MODELS, "toy", lambda: model)
    return measure_step({"model": "toy"})


@pytest.mark.parametrize(
    ("second_seed", "ours", "is_timed"), [(1.1, 1.15, True), (1.1, 1.3, False), (None, 1.15, False)]
)
def test_a_step_with_dropout_may_differ_as_seeds_do(
    no_timer, monkeypatch, second_seed, ours, is_timed
):
    """With None the second seed fails, and gives no spread to go by."""
    row = measure_toy(monkeypatch, second_seed, ours, has_dropout=True)
    assert ("jax_ops" in row.times) == is_timed


def test_a_peer_whose_curve_drifts_is_still_timed(no_timer, monkeypatch):
    assert list(measure_toy(monkeypatch, 1.1, 1.0).times) == ["first", "second", "jax_ops"]


def test_the_benchmark_does_not_time_a_wrong_result(no_timer, monkeypatch):
    monkeypatch.setattr(jax_ops, "kl_div", lambda x, t, **_: (x * t).sum())
    workload = _workloads.Workload("kl_div/small", SMALL_WORKLOADS["kl_div"] | {"dtype": "float32"})
    row = next(_measure.measure(workload))
    assert "jax_ops" not in row.times
    assert "differs from XLA" in row.skipped["jax_ops"]


def measure_cases(monkeypatch, *cases):
    monkeypatch.setitem(_workloads._FAMILIES, "toy", lambda index, dtype: cases[index])
    shapes = [{"index": i, "dtype": "float32"} for i in range(len(cases))]
    return list(_measure.measure(*(_workloads.Workload(f"toy/{x['index']}", x) for x in shapes)))


def test_workloads_that_are_compiled_together_keep_their_own_programs(no_timer, monkeypatch):
    monkeypatch.setattr(_measure, "_MOST_IN_A_GROUP", 2)
    cases = [
        Case([jax.numpy.ones(n)], n % 2, abs, {f"peer {n}": abs}, (1, 1), flops=(n // 2,) * 2)
        for n in (1, 2, 3)
    ]
    assert [(x.workload, x.mode, *x.times) for x in measure_cases(monkeypatch, *cases)] == [
        (f"toy/{n - 1}", mode, f"peer {n}", "jax_ops")
        for n in (1, 2, 3)
        for mode in _measure.MODES[: 1 + n % 2]
    ]


def test_the_benchmark_goes_on_when_a_peer_fails_as_it_runs(no_timer, monkeypatch):
    def fails(x):
        return jax.pure_callback(lambda _: 1 / 0, x, x)

    def works(x):  # A callback too: at exit, JAX raises the error of a GPU's last one again.
        return jax.pure_callback(abs, x, x)

    case = Case([jax.numpy.ones(3)], 0, abs, {"XLA": fails, "other": works}, (1, 1))
    [row] = measure_cases(monkeypatch, case)
    assert (list(row.skipped), list(row.times)) == (["XLA"], ["other", "jax_ops"])


def test_the_benchmark_checks_nothing_against_a_peer_that_gives_nan(no_timer, monkeypatch):
    peers = {"broken": lambda x: x * jax.numpy.nan, "other": abs}
    [row] = measure_cases(monkeypatch, Case([jax.numpy.ones(3)], 0, abs, peers, (1, 1)))
    assert (list(row.skipped), list(row.times)) == (["broken"], ["other", "jax_ops"])


def test_the_benchmark_checks_nothing_against_a_random_peer(no_timer, monkeypatch):
    case = Case(
        [jax.numpy.ones(3)], 0, abs, {"random": lambda x: -x}, (1, 1), random_peers=["random"]
    )
    [row] = measure_cases(monkeypatch, case)
    assert list(row.times) == ["random", "jax_ops"]


def test_the_benchmark_selects_by_family_or_name(capsys):
    assert {w.name.split("/")[0] for w in _workloads.select([])} == {*SMALL_WORKLOADS, "step"}
    assert [w.name for w in _workloads.select(["ssim", "kl_div/gpt2"])] == [
        "kl_div/gpt2",
        "avg_pool3d/ssim",
    ]
    with pytest.raises(SystemExit):
        bench(["nothing"])
    assert "No workload or family is named 'nothing'" in capsys.readouterr().err


def test_every_operator_has_a_reference():
    assert set(jax_ops.reference.__all__) == set(jax_ops.__all__) - {
        "reference",
        "explain",
        "default_implementation",
    }
