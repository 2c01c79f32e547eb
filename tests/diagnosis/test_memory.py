import textwrap

import pytest
from diagnosis.made_up import causes, from_log, megatron_log
from jobs import job

from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import GIB
from meshplan.readers.oom import messages_in

FITS = job(tp=2, micro_batch=1)
TOO_LARGE = job(tp=2, micro_batch=4)


def new(asked="896.00 MiB", allocated=76.9, cached=0.4, others=(), named=True, backend="CUDA"):
    own = allocated + cached + 1.5
    holders = "".join(
        f"Process {71 + place} has {each:.2f} GiB memory in use. " for place, each in enumerate(others)
    )
    holders += "Including non-PyTorch memory, this process has" if named else "Process 9 has"
    holders = f"{holders} {own:.2f} GiB memory in use. " * (backend == "CUDA")
    return (
        f"[rank3]: torch.OutOfMemoryError: {backend} out of memory. Tried to allocate {asked}. GPU 3 has "
        f"a total capacity of 79.11 GiB of which {(79.11 - own - sum(others)) * 1024:.2f} MiB is free. "
        f"{holders}Of the "
        f"allocated memory {allocated:.2f} GiB is allocated by PyTorch, and {cached:.2f} GiB is reserved by "
        "PyTorch but unallocated. If reserved but unallocated memory is large try setting\n"
    )


def old(allocated, reserved, free, allowed=""):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (GPU 0; 79.35 GiB total capacity; "
        f"{allocated} GiB already allocated; {free} GiB free; {allowed}"
        f"{reserved} GiB reserved in total by PyTorch)\n"
    )


XLA = "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: "
MESSAGES = [
    ("too-large", new()),
    ("too-large", new(named=False)),
    ("too-large", new(backend="HIP")),
    ("too-large", new().replace("capacity", "capacty")),
    ("too-large", new("20.00 MiB", 77.3, 0.3)),
    ("too-large", old(76.5, 77.0, 0.9)),
    ("fragmentation", new(allocated=62, cached=15.3)),
    ("fragmentation", old(60.0, 77.0, 0.9)),
    ("other-process", new(allocated=46.9, others=[30])),
    ("other-process", new(allocated=46.9, others=[30], named=False)),
    ("other-process", new(allocated=46.9, others=[30], backend="HIP")),
    ("other-process", new(allocated=71.3, others=[0.8] * 7)),
    ("other-process", old(30.0, 30.5, 0.9)),
    ("memory-cap", old(38.5, 39.0, 38.9, "39.67 GiB allowed; ")),
    ("corrupt-size", "CUDA out of memory. Tried to allocate more than 1EB memory."),
    (
        "too-large",
        XLA + "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 99.2G of 95.74G",
    ),
    ("kernel-scratch", XLA + "Ran out of memory in memory space vmem. Used 130.1M of 128.00M vmem."),
    ("fragmentation", XLA + "Attempting to allocate 1.25G. That was not possible. There are 6.10G free."),
    ("too-large", XLA + "Attempting to allocate 1.25G. That was not possible. There are 610.2M free."),
    ("too-large", XLA + "Out of memory while trying to allocate 8589934592 bytes."),
    ("host-memory", "DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes."),
    ("host-memory", "Out of memory: Killed process 41 (python) total-vm:99000000kB, anon-rss:52428800kB"),
    ("host-memory", "RuntimeError: DataLoader worker (pid 41) is killed by signal: Killed."),
]


@pytest.mark.parametrize(
    ("cause", "message"), MESSAGES, ids=[f"{n}-{each[0]}" for n, each in enumerate(MESSAGES)]
)
def test_each_message_as_printed_and_as_pasted(cause, message):
    for text in (message, "\n".join(textwrap.wrap(message, 70)) if len(message) > 200 else message * 3):
        result = from_log(text)
        assert (result.verdict, causes(result)[0]) == ("out of memory", cause)


def test_old_and_new_messages_mean_different_things_by_reserved():
    (before,), (after,) = messages_in(old(60.0, 77.0, 0.9)), messages_in(new(allocated=60, cached=17))
    assert (before.allocated, before.cached) == (after.allocated, after.cached) == (60 * GIB, 17 * GIB)


def test_the_async_allocator_prints_a_line_for_each_figure():
    lines = [
        "Allocation on device 0 would exceed allowed memory. (out of memory)",
        "Currently allocated     : 77 GiB",
    ]
    lines += ["Requested               : 2.00 GiB", "Device limit            : 79.11 GiB"]
    failure = max(
        messages_in("\n".join([*lines, "Free (according to CUDA): 16.00 MiB"])), key=lambda m: m.detail
    )
    assert (failure.allocated, failure.requested, failure.free) == (77 * GIB, 2 * GIB, 2**24)


def test_a_log_that_only_mentions_memory_did_not_run_out():
    before = "Total hbm usage >= 61.2G:\nAttempting to load a checkpoint\n  oom_observer ...... False\n"
    assert from_log(megatron_log([5] * 12, before=before)).verdict == "unknown"


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (f"{4 * 8192 * 128256 / 2 * 4 / GIB:.2f} GiB", "logits"),
        (f"{4 * 8191 * 128256 * 4 / GIB:.2f} GiB", "logits"),
        (f"{4 * 8192 * 128256 / 2 * 2 / GIB:.2f} GiB", "logits"),
        (f"{4 * 16 * 8192**2 * 4 / GIB:.2f} GiB", "attention-kernel"),
        ("7.00 GiB", "too-large"),
    ],
)
def test_a_tensor_is_known_by_its_size(asked, cause):
    assert causes(from_log(new(asked), TOO_LARGE))[0] == cause


def test_the_fix_is_a_change_that_fits_and_no_single_change_is_cheaper():
    assert not estimate_job(TOO_LARGE).fits
    fix = from_log(new(), TOO_LARGE).suspects[0].fix
    smaller, recomputed = estimate_job(FITS), estimate_job(job(tp=2, micro_batch=4, recompute="full"))
    assert smaller.fits
    assert float(fix.split("take ")[1].split()[0]) <= 1.005 * smaller.step_time_s < recomputed.step_time_s
    assert float(fix.split("should need ")[1].split()[0]) < smaller.memory.capacity_gib


def test_a_job_that_should_fit_is_told_so_and_still_gets_a_leaner_one():
    (found,) = from_log(megatron_log([12] * 5) + new(), FITS).suspects
    assert "the run differs from the job" in found.evidence
    assert float(found.fix.split("should need ")[1].split()[0]) < estimate_job(FITS).memory.allocated_gib - 3


def test_what_is_not_the_jobs_fault_does_not_change_the_job():
    assert causes(from_log(new(allocated=46.9, others=[30]), FITS)) == ["other-process"]
