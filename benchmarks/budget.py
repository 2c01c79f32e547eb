"""Time of whole `meshplan budget` commands, start-up included: python benchmarks/budget.py."""

import json
import os
import subprocess
import sys
import time

CASES = (
    "--flops 1e24",
    "--target-loss 2.1 --unique-tokens 500B --inference-tokens 2T",
    "--hardware h100 --chips 64 --days 21",
    "--hardware h100 --chips 512 --days 30",
    "--hardware h100 --chips 16384 --days 54 --seq-len 8192",
    "--hardware tpu-v5p --chips 8960 --days 30",
    "--hardware b200 --money 10M --days 45",
    "--hardware h100 --chips 512 --days 30 --moe",
    "--hardware gb200 --chips 4608 --days 60 --moe --experts 256",
    "--hardware h100 --chips 15360 --days 60 --moe --experts 384 --seq-len 32768",
)


def children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


for case in CASES:
    wall, cpu = time.perf_counter(), children_cpu_s()
    command = [sys.executable, "-m", "meshplan", "budget", *case.split(), "--json"]
    plan = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["cluster_plan"]
    print(
        f"{time.perf_counter() - wall:5.2f} s {children_cpu_s() - cpu:5.2f} CPU s "
        f"{len(plan['candidates']) if plan else 0:3} shapes  {case}"
    )
