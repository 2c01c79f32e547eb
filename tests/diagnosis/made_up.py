"""Logs, messages and traces in the formats of the real programs, with figures that the tests choose."""

import json
import random

from meshplan.diagnosis.diagnose import diagnose
from meshplan.readers.stream import Text

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
FLASH = "void cutlass::device_kernel<flash::FlashAttnFwdSm90>"
NORM = "void at::native::vectorized_elementwise_kernel<4>"


def causes(result):
    return [each.cause for each in result.suspects]


def megatron_log(times, *, before="", every=1, after=lambda step: ""):
    lines = (
        f" iteration {step:8}/   99999 | elapsed time per iteration (ms): {1e3 * time:.1f} |\n{after(step)}"
        for step, time in zip(range(every, every * (len(times) + 1), every), times, strict=True)
    )
    return before + "".join(lines)


def noisy(times, seed=0, noise=0.01):
    draw = random.Random(seed)
    return [time * draw.lognormvariate(0, noise) for time in times]


def from_log(text, job=None, **more):
    return diagnose(job, logs=[Text("train.log", text)], **more)


def event(category, name, start_s, seconds, **args):
    times = {"ts": round(1.7e15 + start_s * 1e6), "dur": round(seconds * 1e6)}
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7, **times, "args": args}


def collective(seconds, gigabytes, ranks, description="DATA_PARALLEL_GROUP_WITH_CP"):
    args = {
        "Collective name": "_allgather_base",
        "In msg nelems": int(gigabytes * 1e9 / 2 / len(ranks)),
        "Out msg nelems": int(gigabytes * 1e9 / 2),
        "dtype": "BFloat16",
        "Group size": len(ranks),
        "Process Group Name": "3",
        "Process Group Description": description,
        "Process Group Ranks": str(list(ranks)),
    }
    return "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", seconds, args


def trace(step, *, rank=0, world=1, steps=4, **header):
    """`step` lists what runs in turn: a name, seconds and perhaps arguments. `idle` and the like are gaps."""
    events, now = [], 0.0
    host = {
        "loader": ("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"),
        "cudaFree": ("cuda_runtime", "cudaFree"),
    }
    for number in range(steps):
        began = now
        for name, seconds, *args in step(number) if callable(step) else step:
            if name != "idle":
                events.append(event(*host.get(name, ("kernel", name)), now, seconds, **dict(*args)))
            now += seconds
        for category in ("user_annotation", "gpu_user_annotation"):
            events.append(event(category, f"ProfilerStep#{number}", began, now - began))
    info = {"backend": "nccl", "rank": rank, "world_size": world}
    device = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    document = {"deviceProperties": device, "distributedInfo": info, **header, "traceEvents": events}
    return Text(f"rank{rank}.json", json.dumps(document))
