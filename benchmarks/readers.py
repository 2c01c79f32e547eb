"""CPU time and peak memory of reading many jobs, and of refusing files: python benchmarks/readers.py."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import yaml

READER = """
import resource, sys, time
from pathlib import Path
from meshplan.errors import InputError
from meshplan.readers.jobs import BadJob, read_jobs
start = time.process_time()
try:
    outcome = f"{sum(not isinstance(job, BadJob) for job in read_jobs(Path(sys.argv[1]))):,} jobs"
except InputError:
    outcome = "refused"
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{outcome:>14} {time.process_time() - start:6.2f} CPU s {peak / 1e6:5.0f} MB")
"""


def jobs(count: int, models: int) -> list[object]:
    return [
        {
            "id": index,
            "model": {
                "layers": 32,
                "hidden": 4096,
                "ffn": 8192 + index % models,
                "heads": 32,
                "vocab": 32000,
            },
            "cluster": {"hardware": "h100", "chips": 64},
            "workload": {"seq_len": 4096, "global_batch": 64 * (1 + index % 50)},
            "layout": {"tp": 2 ** (index % 4), "pp": 2},
        }
        for index in range(count)
    ]


FILES: dict[str, Callable[[], str]] = {
    "100-models.jsonl": lambda: "\n".join(map(json.dumps, jobs(10_000, 100))),
    "all-models-differ.jsonl": lambda: "\n".join(map(json.dumps, jobs(10_000, 10_000))),
    "100-models.yaml": lambda: yaml.safe_dump_all(jobs(10_000, 100)),
    "ten-times-as-many.jsonl": lambda: "\n".join(map(json.dumps, jobs(100_000, 100))),
    "too-many.jsonl": lambda: "{}\n" * 10_000_000,
    "too-many.yaml": lambda: "[" + "a," * 4_000_000 + "]",
    "too-many.json": lambda: "[" + "{}," * 5_000_000 + "{}]",
    "nested.yaml": lambda: "[" * 4_000_000,
    "aliases.yaml": lambda: "- &a0 x\n" + "".join(f"- &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Linux counts a parent's memory in its child's peak, so the files are made in a process of their own.
        subprocess.run([sys.executable, __file__, folder], check=True)
        for name in FILES:
            print(f"{name:26}", end="", flush=True)
            subprocess.run([sys.executable, "-c", READER, Path(folder, name)], check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        for file_name, make in FILES.items():
            Path(sys.argv[1], file_name).write_text(make())
    else:
        main()
