"""The benchmark's table, JSON and chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jax_ops
from jax_ops.bench._measure import MODES, OURS, Row

_ROWS_IN_ONE_COLUMN = 20


def table(rows: Sequence[Row]) -> str:
    """Markdown, with the peers that did not run listed below it."""
    lines = [
        [
            "Workload",
            "Mode",
            "Floor µs",
            "Ours µs",
            "Best peer µs",
            "Speed-up",
            "Target",
            "Memory MB (peer's)",
            "Other peers µs",
        ]
    ]
    for row in rows:
        best, speedup = row.best_peer, row.speedup
        memory = [(row.temporary_bytes | row.peak_bytes).get(name or "") for name in (OURS, best)]
        ours_memory, peer_memory = (
            "-" if size is None else f"{size / 1e6:,.1f}" for size in memory
        )
        others = [f"{_time(t)} {name}" for name, t in row.times.items() if name not in (OURS, best)]
        lines.append([
            row.workload,
            row.mode,
            "-" if row.floor is None else _time(row.floor),
            _time(row.times[OURS]) if OURS in row.times else "FAILED",
            f"{_time(row.times[best])} {best}" if best else "-",
            (f"{speedup:.2f}" if speedup else "-") + (f" ({row.caveat})" if row.caveat else ""),
            f"{row.target or '-'}{' (short)' if row.is_short else ''}",
            f"{ours_memory} ({peer_memory})",
            ", ".join(others),
        ])  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]

    skipped: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for item in row.skipped.items():
            skipped.setdefault(item, {})[row.workload] = None
    notes = [
        f"{name} did not run {', '.join(names)}: {why}" for (name, why), names in skipped.items()
    ]
    notes += [f"Our operators take {r.share:.0%} of {r.workload}" for r in rows if r.share]
    return "\n".join([*text, "", *notes])


def write_json(rows: Sequence[Row], path: Path) -> None:
    report = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "jax_ops": jax_ops.__version__,
        "time_unit": "microseconds",
        "rows": [
            dataclasses.asdict(r)
            | {"best_peer": r.best_peer, "speedup": r.speedup, "caveat": r.caveat}
            for r in rows
        ],
    }
    path.write_text(json.dumps(report, indent=1) + "\n")


def write_plot(rows: Sequence[Row], path: Path) -> None:
    """Speed-up over the best peer, on a log axis so that losses show as clearly as wins.

    Rows with a caveat are left out.
    """
    from matplotlib.figure import Figure

    rows = [row for row in rows if not row.caveat]
    names = list(dict.fromkeys(row.workload for row in rows))
    height = max(1, min(len(names), max(_ROWS_IN_ONE_COLUMN, -(-len(names) // 2))))
    columns = [names[first : first + height] for first in range(0, len(names) or 1, height)]
    figure = Figure(figsize=(6 * len(columns), 1.2 + 0.26 * height), layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True, squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        _draw(axes, column, [row for row in rows if row.workload in column])
        axes.set_ylim(height - 0.4, -0.6)
    panels[-1].legend()
    figure.savefig(path)


def _draw(axes: Any, names: list[str], rows: Sequence[Row]) -> None:
    for mode, shift in zip((*MODES, "step"), (-0.2, 0.2, 0), strict=True):
        bars = [
            (names.index(r.workload) + shift, r.speedup)
            for r in rows
            if r.mode == mode and r.speedup
        ]
        drawn = axes.barh([y for y, _ in bars], [x - 1 for _, x in bars], 0.4, left=1, label=mode)
        axes.bar_label(drawn, [f"{x:.2f}" for _, x in bars], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up over the best peer")


def _time(microseconds: float) -> str:
    return f"{microseconds:,.{1 if microseconds < 100 else 0}f}"
