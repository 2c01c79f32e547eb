"""CPU time and peak memory of whole commands, on inputs of the usual size and ten times it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from meshplan.evidence.published import published_rows

JOB = "--hardware h100 --chips 64 --seq-len 4096"
# What grows, its usual size, and the command. {n} is the size, and {runs} and {profile} hold that many runs.
CASES = [
    ("jobs", 1000, "estimate {runs} --json"),
    ("runs", 1000, "validate {runs} --report report.html --force"),
    ("runs", 20, "calibrate --runs {runs} -o {profile} --force"),
    ("runs", 20, f"plan llama-3-70b {JOB} --batch 256 --profile {{profile}}"),
    ("runs", 200, "calibrate --runs {runs} -o {profile} --force"),
    ("runs", 200, f"plan llama-3-70b {JOB} --batch 256 --profile {{profile}}"),
    ("microbatches", 400, f"estimate llama-3-70b {JOB} --tp 8 --pp 8 --batch {{n}} --trace t.json --force"),
    ("chips", 1280, "plan llama-3-70b --hardware h100 --chips {n} --seq-len 8192 --batch {n}"),
    ("layers", 80, f"plan {{config}} {JOB} --batch 256"),
]


def inputs(folder, size):
    rows = [row for row in published_rows() if row["cluster"]["hardware"] == "h100"]
    runs, config = folder / f"runs-{size}.jsonl", folder / "config.json"
    with runs.open("w") as file:
        file.writelines(
            json.dumps(rows[place * 7 % len(rows)] | {"id": place}) + "\n" for place in range(size)
        )
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "vocab_size": 32000}
    config.write_text(json.dumps(shape | {"model_type": "llama", "num_hidden_layers": size}))
    return {"n": size, "runs": runs.name, "config": config.name, "profile": f"profile-{size}.json"}


def main():
    with tempfile.TemporaryDirectory() as folder:
        for what, usual, command in CASES:
            for size in (usual, 10 * usual):
                arguments = command.format(**inputs(Path(folder), size)).split()
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                process = subprocess.Popen(
                    [sys.executable, "-m", "meshplan", *arguments], cwd=folder, **quiet
                )
                _, status, used = os.wait4(process.pid, 0)
                peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                print(
                    f"{arguments[0]:10}{size:7,} {what:13}{used.ru_utime + used.ru_stime:6.2f} CPU s"
                    f"{peak / 1e6:6.0f} MB  exit {os.waitstatus_to_exitcode(status)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
