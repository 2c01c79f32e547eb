"""CPU time of a fit, beside the PyPI package `chinchilla`: python benchmarks/fit.py [LOSSES] [--peer].

Without a table it fits 240 synthetic runs. `--peer` installs the package under .cache/ and gives it the same
rows, the same objective and the grid of starts in its README, which takes minutes; `--grid 3` is quicker.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from meshplan.laws.fit import fit_law
from meshplan.laws.solver import huber
from meshplan.laws.surface import Surface
from meshplan.readers.losses import LossTable, Run, read_losses

PEER = Path(__file__).resolve().parents[1] / ".cache" / "chinchilla"
PEER_FIT = """
import functools, json, sys, time
import matplotlib; matplotlib.use("Agg")
import numpy as np
from chinchilla import Chinchilla
from chinchilla._metrics import log_huber
spans = {"E": (1, 2), "a": (1, 10), "b": (1, 10), "alpha": (0.1, 0.7), "beta": (0.1, 0.7)}
grid = {key: np.linspace(*span, int(sys.argv[1])) for key, span in spans.items()}
peer = Chinchilla(".", param_grid=grid, loss_fn=functools.partial(log_huber, delta=1e-3), log_level=40)
peer.visualizer.optim = lambda *args, **kwargs: None  # its plot is not part of the fit
start = time.process_time()
peer.fit(parallel=False)
constants = [float(getattr(peer, key)) for key in ("E", "A", "B", "alpha", "beta")]
print(json.dumps([time.process_time() - start, constants]))
"""


def synthetic(rows: int) -> LossTable:
    random = np.random.default_rng(0)
    params = 10 ** random.uniform(7.7, 10.2, rows)
    tokens = params * 10 ** random.uniform(0, 2.5, rows)
    loss = (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * np.exp(random.normal(0, 0.006, rows))
    runs = (Run(line, *row) for line, row in enumerate(np.stack([params, tokens, loss], 1).tolist(), 2))
    return LossTable("synthetic", tuple(runs), {})


def cpu_s(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def peer(table: LossTable, grid: int) -> None:
    python = PEER / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "chinchilla==0.2.0"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = (f"{6 * run.params * run.tokens},{run.params},{run.tokens},{run.loss}\n" for run in table.runs)
        Path(folder, "df.csv").write_text("C,N,D,loss\n" + "".join(rows))
        done = subprocess.run(
            [python, "-c", PEER_FIT, str(grid)], cwd=folder, check=True, stdout=subprocess.PIPE
        )
    seconds, constants = json.loads(done.stdout.splitlines()[-1])
    params, tokens, loss = np.array([(run.params, run.tokens, run.loss) for run in table.runs]).T
    objective = huber(np.log(Surface(*constants).loss(params, tokens) / loss)).sum()
    print(f"chinchilla 0.2.0, {grid**5:,} starts: {seconds:.1f} CPU s, objective {objective:.9f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="?", type=Path)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--grid", type=int, default=5, help="the peer's starts along each of five axes")
    arguments = parser.parse_args()
    table = read_losses(arguments.losses) if arguments.losses else synthetic(240)
    print(f"{table.name}: objective {fit_law(table, 0).objective:.9f}")
    for each in (table, synthetic(2400), synthetic(20_000)):
        alone, whole = (cpu_s(lambda: fit_law(each, draws)) for draws in (0, 1000))  # noqa: B023
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{len(each.runs):>6,} rows: fit and checks {alone:.3f} CPU s, "
            f"with 1,000 resamples {whole:.2f} CPU s, peak {peak / 1e6:.0f} MB"
        )
    if arguments.peer:
        peer(table, arguments.grid)


if __name__ == "__main__":
    main()
