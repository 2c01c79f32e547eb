"""Time and peak memory of reading large trainer logs: python benchmarks/logs.py [GIGABYTES]."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

JOB = Path(__file__).resolve().parents[1] / "examples" / "job.yaml"
READER = """
import resource, sys
from pathlib import Path
from meshplan.readers.jobs import read_job
from meshplan.readers.logs import read_log
reading = read_log(Path(sys.argv[1]), read_job(Path(sys.argv[2])))
usage = resource.getrusage(resource.RUSAGE_SELF)
assert reading.step_time_s == 6.4, reading
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{reading.steps:>10,} steps {usage.ru_utime + usage.ru_stime:6.1f} CPU s {peak / 1e6:5.0f} MB")
"""


def step(number: int) -> str:
    return (
        f" iteration {number:8}/99999999 | consumed samples: {128 * number:12} | elapsed time per iteration "
        "(ms): 6400.0 | learning rate: 3.000000E-04 | global batch size:   128 | lm loss: 2.104930E+00 |"
        " loss scale: 1.0 | grad norm: 0.275 | number of skipped iterations:   0 |"
        " number of nan iterations:   0 |\n"
    )


SHAPES: dict[str, Callable[[int], str]] = {
    "mostly other output": lambda n: (
        step(n) + "gpu-a:41:97 [3] NCCL INFO Channel 03/0 : 3[3] -> 2[2]\n" * 200
    ),
    "nothing but steps": step,
    "progress bars": lambda n: step(n) + "\r\x1b[32m 41%|████      | 410/1000 [00:41<00:59]\x1b[0m" * 2000,
    "one endless line": lambda n: step(n) if n < 10 else "x" * 100_000,
}


def main(gigabytes: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        for name, piece in SHAPES.items():
            with path.open("wb") as file:
                number = size = 0
                while size < gigabytes * 1e9:
                    number += 1
                    size += file.write(piece(number).encode())
            print(f"{gigabytes:g} GB, {name:20}", end="", flush=True)
            subprocess.run([sys.executable, "-c", READER, path, JOB], check=True)


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)
