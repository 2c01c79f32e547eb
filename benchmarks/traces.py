"""Time and peak memory of diagnosing large profiler traces: python benchmarks/traces.py [GIGABYTES]."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

NAMES = (
    "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
    "flash::FlashAttnFwdSm90",
    "at::native::elementwise_kernel",
)
KERNEL_US, EVERY_US, STEP = 90, 100, 20_000  # a step is this many kernels


def event(category: str, name: str, number: int, microseconds: int, args: str = "") -> str:
    times = f'"ts": {7e12 + number * EVERY_US:.3f}, "dur": {microseconds}'
    place = f'"ph": "X", "cat": "{category}", "name": "{name}", "pid": 0, "tid": 7'
    return f'{{{place}, {times}, "args": {{{args}}}}},\n'


def kernel(number: int, args: str = "") -> str:
    step = event("user_annotation", f"ProfilerStep#{number // STEP}", number, STEP * EVERY_US)
    name = NAMES[number % 3] if number % 50 else "ncclDevKernel_AllGather_RING_LL"
    return step * (number % STEP == 0) + event("kernel", name, number, KERNEL_US, args)


def usual(number: int) -> str:
    """Each kernel with its launch, its operators and the arrows between them, as in a real trace."""
    ids = f'"External id": {number}, "correlation": {number}'
    launch = f'{ids}, "stream": 7, "registers per thread": 168, "grid": [132, 1, 1], "block": [384, 1, 1]'
    arrow = f'{{"ph": "f", "id": {number}, "pid": 0, "tid": 7, "ts": 7e12, "cat": "ac2g", "name": "ac2g"}},\n'
    host = event("cpu_op", "aten::mm", number, 20, ids) * 4 + event(
        "cuda_runtime", "cudaLaunchKernel", number, 5, ids
    )
    return host + kernel(number, launch) + arrow * 2


SHAPES: dict[str, Callable[[int], str]] = {"the usual mix": usual, "nothing but bare kernels": kernel}


def main(gigabytes: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        for name, piece in SHAPES.items():
            with path.open("w") as file:
                kernels, size = 0, file.write('{"traceEvents": [')
                while size < gigabytes * 1e9:
                    size += file.write(piece(kernels))
                    kernels += 1
                file.write("{}]}")
            command = [sys.executable, "-m", "meshplan", "diagnose", "--trace", str(path), "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                (device,) = json.load(process.stdout)["devices"]
                usage = os.wait4(process.pid, 0)[2]
            assert abs(device["busy_s"] / (kernels * KERNEL_US / 1e6) - 1) < 1e-6, device
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            cpu_s = usage.ru_utime + usage.ru_stime
            print(
                f"{gigabytes:g} GB, {name:25} {kernels:>10,} kernels {cpu_s:5.1f} CPU s {peak / 1e6:4.0f} MB"
            )


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)
