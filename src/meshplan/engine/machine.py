"""The machine that the ranks really run on: its chip, its speeds and its free memory."""

import os
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from meshplan.catalog.constants import fitted_values
from meshplan.catalog.hardware import hardware_named, hardware_names
from meshplan.errors import InputError


def chip_name(device: torch.device) -> str:
    """The catalogue's name for the chip, or else one made from what the system calls it."""
    if device.type == "cuda":
        return gpu_name(torch.cuda.get_device_name(device))
    found = re.search(r"model name\s*: (.*)", _contents("/proc/cpuinfo"))
    return _slug(f"{found[1] if found else platform.machine()} {torch.get_num_threads()} thread cpu")


def gpu_name(product: str) -> str:
    """A GPU that the catalogue lacks is described by measuring it."""
    try:
        return hardware_named(product).name
    except InputError:
        return _slug(product)


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(.*?\)", "", text.lower())))


def _contents(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def free_host_bytes() -> int:
    """Memory that new processes could use, within a container's limit."""
    available = re.search(r"MemAvailable:\s*(\d+)", _contents("/proc/meminfo"))
    limit = _contents("/sys/fs/cgroup/memory.max").strip()
    free = int(available[1]) * 1024 if available else host_bytes()
    return min(free, int(limit)) if limit.isdigit() else free


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The slowest rank's median time, with all ranks working at once as they do in training."""
    calls, times = 20 if device.type == "cuda" else 2, []
    for _ in range(repeats + 1):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    slowest = torch.tensor(median(times[1:]), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def chip_figures(device: torch.device, repeats: int) -> dict[str, float]:
    """Measured figures of `Hardware`. Every rank calls this."""
    side, elements = (8192, 2**27) if device.type == "cuda" else (512, 2**24)

    def flops(dtype: torch.dtype) -> float:
        left, right, product = torch.randn(3, side, side, device=device).to(dtype)
        return 2 * side**3 / seconds_of(lambda: torch.mm(left, right.T, out=product), device, repeats)

    source, target = torch.ones(2, elements, device=device)
    copying = 2 * source.nbytes / seconds_of(lambda: target.copy_(source), device, repeats)
    figures = {"hbm_bandwidth": copying / fitted_values()["memory_efficiency"]}  # the figure is a peak
    name = chip_name(device)
    if name in hardware_names() and (peak := hardware_named(name).bf16_flops):
        return figures | {"matmul_efficiency": min(flops(torch.bfloat16) / peak, 1)}
    # With no data sheet, what a large matmul sustains stands in for the peak.
    speeds = {"bf16_flops": flops(torch.bfloat16), "fp32_flops": flops(torch.float32)}
    return figures | speeds | {"matmul_efficiency": 1}
