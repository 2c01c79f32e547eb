"""Rehearsals at full scale, and the estimate beside them: python benchmarks/rehearse.py [LAYOUTS [SEED]]."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

# A model, its ranks, sequences in a step, its layout, and the stage to rehearse.
CASES = (
    ("llama-3-70b", 512, 2048, {"tp": 8, "recompute": "full"}, 0),
    ("llama-3-70b", 512, 2048, {"tp": 8, "recompute": "selective"}, 0),
    ("llama-3.1-405b", 16384, 2048, {"tp": 8, "pp": 16, "recompute": "full"}, 1),
    ("llama-3.1-405b", 16384, 2048, {"tp": 8, "pp": 16, "vpp": 8}, 15),
    ("qwen3-235b-a22b", 512, 1024, {"ep": 32, "recompute": "full"}, 0),
)


def time_whole_commands(folder: Path) -> None:
    for model, chips, batch, layout, stage in CASES:
        job = {
            "model": model,
            "cluster": {"hardware": "h100", "chips": chips},
            "workload": {"seq_len": 8192, "global_batch": batch},
            "layout": layout | {"zero": 3},
        }
        (path := folder / "job.json").write_text(json.dumps(job))
        command = [sys.executable, "-m", "meshplan", "rehearse", str(path), "--stage", str(stage), "--json"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            result = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        error = result["estimate"]["peak_bytes"] / result["peak_bytes"] - 1
        print(
            f"{time.perf_counter() - start:5.1f} s {usage.ru_utime + usage.ru_stime:5.1f} CPU s "
            f"{usage.ru_maxrss / 2**20:4.2f} GiB resident; peak {result['peak_bytes'] / 2**30:5.1f} GiB, "
            f"estimate {error:+.1%}: {model} on {chips}, {layout}, stage {stage}",
            flush=True,
        )


def compare(count: int, seed: int) -> None:
    from engine import witness

    from meshplan.engine.rehearse import layer_passes, rehearse
    from meshplan.search.describe import layout_text

    groups = {
        "no pipeline": lambda job: job.layout.pp == 1,
        "full pipeline": lambda job: job.layout.pp > 1 and witness.fills_pipeline(job),
        "starved pipeline": lambda job: not witness.fills_pipeline(job),
    }
    for name, belongs in groups.items():

        def wanted(job, belongs=belongs):
            return belongs(job) and layer_passes(job) <= 160

        errors, others = [], 0
        for job, stage in witness.sample(count, seed, layers=None, chips=128, batch=64, wanted=wanted):
            rehearsal = rehearse(job, stage)
            errors.append(rehearsal.estimate.peak_bytes / rehearsal.peak_bytes - 1)
            if misses := witness.misses(rehearsal):
                others += bool(misses.keys() - {"peak_bytes"})
                listed = ", ".join(f"{figure} {error:+.1%}" for figure, error in misses.items())
                print(f"  {job.model.name}, {layout_text(job)}, stage {stage}: {listed}", flush=True)
        print(
            f"{name}: FLOPs and bytes within 1% on {count - others} of {count}; peak within 5% on "
            f"{sum(abs(error) <= 0.05 for error in errors)}, median {median(map(abs, errors)):.1%}, "
            f"from {min(errors):+.1%} to {max(errors):+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        time_whole_commands(Path(scratch))
    compare(int(sys.argv[1]) if sys.argv[1:] else 20, int(sys.argv[2]) if sys.argv[2:] else 7)
