"""Whole-command time of export and check, and of refusing outsized scripts: python benchmarks/handoff.py."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ROUNDS = 3
GPUS = {"hardware": "h100", "chips": 512}
WORKLOAD = {"seq_len": 8192, "global_batch": 512}
JOBS = {
    "megatron": ("llama-3-70b", GPUS, {"tp": 4, "pp": 4, "vpp": 5}),
    "torchtitan": ("llama-3-70b", GPUS, {"tp": 4}),
    "deepspeed": ("llama-3-8b", GPUS, {"zero": 3}),
    "accelerate": ("llama-3-8b", GPUS, {}),
    "maxtext": ("llama-3-70b", {"hardware": "tpu-v5p", "chips": 512}, {"tp": 4}),
    "megatron, DeepSeek-V3": ("deepseek-v3", {"hardware": "h800", "chips": 2048}, {"pp": 16, "ep": 64}),
}
QWEN = (EXAMPLES / "megatron-qwen3-30b-a3b.sh").read_text()
OUTSIZED = {
    "a blend of 8,000 data sets": QWEN.replace(
        '"$DATA_PATH"', "0.5 /data/corpus/shard_text_document " * 8000
    ),
    "doubling a variable": "A=xx\n" + 'A="$A$A"\n' * 100,
    "functions that fan out": "".join(f"f{n}() {{ {f'f{n + 1}; ' * 20}}}\n" for n in range(11)) + "f0",
    "half a mebibyte of commands": "a;" * 2**18,
    "half a mebibyte of branches": "a && X=1\n" * 58_000,
    "over the size limit": "#" * 2**20,
}


def measure(name: str, *arguments: object) -> None:
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        command = [sys.executable, "-m", "meshplan", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        rounds.append((time.perf_counter() - start, usage.ru_utime + usage.ru_stime))
    wall, cpu = map(min, zip(*rounds, strict=True))
    code = os.waitstatus_to_exitcode(status)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(f"{name:38} {wall:5.2f} s {cpu:5.2f} CPU s {megabytes:4.0f} MB  exit {code}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        job, folder, script = (Path(scratch) / name for name in ("job.json", "out", "script.sh"))
        for name, (model, cluster, layout) in JOBS.items():
            job.write_text(
                json.dumps({"model": model, "cluster": cluster, "workload": WORKLOAD, "layout": layout})
            )
            measure(f"export {name}", "export", job, "--to", name.partition(",")[0], "-o", folder, "--force")
            measure(f"check {name}", "check", folder / "launch.sh")
        for name, text in ({"the Qwen3 example": QWEN} | OUTSIZED).items():
            script.write_text(text)
            measure(f"check {name}", "check", script, "--hardware", "h100")


if __name__ == "__main__":
    main()
