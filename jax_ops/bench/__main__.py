"""Times jax_ops beside every installed peer on this GPU."""

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from tqdm import tqdm

from jax_ops.bench import _measure, _report, _steps, _workloads


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_ops.bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a family (attention) or a workload (attention/gpt2); default: all",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the speed-ups here")
    arguments = parser.parse_args(argv)
    try:
        workloads = _workloads.select(arguments.names)
    except ValueError as error:
        parser.error(str(error))
    for flag, path in (("--json", arguments.json), ("--plot", arguments.plot)):
        if path and not path.parent.is_dir():
            parser.error(f"{flag}: the folder {path.parent} does not exist")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: install the `plot` extra")
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmark needs an NVIDIA GPU, and JAX is on {jax.default_backend()}")

    steps = [x for x in workloads if x.name.startswith("step/")]
    operators = [x for x in workloads if x not in steps]
    rows: list[_measure.Row] = []
    with tqdm(total=len(workloads), unit="workload") as progress:
        for row in itertools.chain(_measure.measure(*operators), map(_steps.measure, steps)):
            rows.append(row)
            progress.set_description(row.workload)
            progress.update(row.mode != "train")
            if arguments.json:
                _report.write_json(rows, arguments.json)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print(_report.table(rows))
    if arguments.plot:
        _report.write_plot(rows, arguments.plot)
    return int(any(_measure.OURS in row.skipped for row in rows))


if __name__ == "__main__":
    sys.exit(main())
