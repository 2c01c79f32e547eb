"""For each cause, the measurement that settles it and the usual fix."""

from meshplan.diagnosis.result import Certainty, Suspect

_PROFILE = "Profile three steps with torch.profiler on every rank, and pass the files as --trace."
_SNAPSHOT = "Record torch.cuda.memory._record_memory_history() up to the failure, and open the snapshot."

CAUSES = {
    "network": (
        "Run all_gather_perf -b 8 -e 8G -f 2 on these nodes, in this container, and pass it as --nccl.",
        "Start with NCCL_DEBUG=INFO and look for NET/IB, or your cloud's plugin, and GDRDMA. If they are "
        "missing, give the container the RDMA devices and libraries, and unset NCCL_IB_DISABLE. If the "
        "network really is this slow, plan for it with --scale-out-gbit.",
    ),
    "node-links": (
        "Run nvidia-smi topo -m, and all_gather_perf on one node, which you can pass as --nccl.",
        "Unset NCCL_P2P_DISABLE. If the GPUs are joined only by PCIe, plan with the PCIe model of the chip.",
    ),
    "slow-rank": (
        "Pass traces of all ranks as --trace to find it. Then swap its node for a spare and time ten steps.",
        "Replace the node, or look at its clocks, temperature and other processes with nvidia-smi and top.",
    ),
    "data-loading": (
        "Time ten steps on one batch that is kept in memory, or on mock data.",
        "Tokenize beforehand, read from local disk, and give the loader more workers.",
    ),
    "periodic-pauses": (
        "Compare the period with those of saving, evaluating and logging. Then try with gc.disable().",
        "Save and evaluate less often, or save in another process. For Python's garbage collector, turn it "
        "off and collect at the same step on every rank.",
    ),
    "drift": (
        "Restart from a checkpoint. If the run is still slow afterwards, watch the GPUs' clocks.",
        "Collect garbage at the same step on every rank, and look for a memory leak or an overheating GPU.",
    ),
    "uneven-batches": (
        "Log each step's longest sequence beside its time, or time ten steps on one fixed batch.",
        "Pack sequences to one length, or group them by length so that ranks get equal work.",
    ),
    "attention-kernel": (
        "Profile one step and look for kernels named flash or fmha. Softmax kernels mean that it is unfused.",
        "Install FlashAttention and select it, and pass no explicit attention mask.",
    ),
    "allocator": (
        "Print torch.cuda.memory_stats()['num_alloc_retries'] each step. It should stop growing.",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or free memory with a smaller microbatch.",
    ),
    "recompilation": (
        "Run with TORCH_LOGS=recompiles, which names the guard that fails.",
        "Pad inputs to a few fixed shapes or mark them dynamic, and pass lengths as plain integers.",
    ),
    "stage-imbalance": (
        "Move one layer off that stage and time ten steps.",
        "Give that stage fewer layers.",
    ),
    "expert-imbalance": (
        "Log the tokens that each expert gets, or time ten steps with balance forced.",
        "Turn on an auxiliary balance loss or expert bias, or cap each expert's tokens.",
    ),
    "expert-kernels": (
        "Profile one step: looped experts show as one small matmul for each expert.",
        "Use grouped matmuls for the experts.",
    ),
    "small-work": (
        "Double the microbatch. If a microbatch then takes about as long, the CPU is the limit.",
        "Use a larger microbatch, torch.compile or CUDA graphs, and keep .item() out of the loop.",
    ),
    "slow-kernels": (
        "Time one large matmul on that GPU with `meshplan calibrate --probe`, and watch its clocks.",
        "Check the power limit and cooling, and that the run is in the precision that you meant.",
    ),
    "unfused-kernels": (_PROFILE, "Turn on torch.compile or the trainer's fused kernels."),
    "overlap": (
        "Profile one step, and see whether communication kernels run beside the matmuls.",
        "Check in the trainer's printed settings that overlap is on.",
    ),
    "recomputation": (
        "Look for recomputation or gradient checkpointing in the trainer's printed settings.",
        "Turn it off if it is on, or add it to the job.",
    ),
    "precision": (
        "Profile one step, and read the types in the names of the matmul kernels.",
        "Check in the trainer's printed settings that the precision took effect.",
    ),
    "layout": ("Time ten steps of the other layout.", "Change the layout."),
    "mfu-formula": (
        "Compute MFU yourself: FLOPs per token × tokens/s ÷ (chips × the dense peak FLOP/s).",
        "Correct the formula. That changes the figure, not the speed.",
    ),
    "too-large": (_SNAPSHOT, "Use a smaller microbatch, more recomputation, more sharding or more chips."),
    "logits": (
        "See whether the traceback ends in the loss or the output layer.",
        "Use a chunked or fused cross-entropy, such as Liger's, or a smaller microbatch.",
    ),
    "fragmentation": (
        "Run again with the fix. If it then fails with little memory unallocated, the job is too large.",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    "other-process": (
        "Run nvidia-smi or rocm-smi on that node, before the job starts and while it runs.",
        "Stop the other process. If it is another rank, call torch.cuda.set_device(local_rank) before any "
        "other CUDA call, and load checkpoints with map_location='cpu'.",
    ),
    "memory-cap": (
        "Look for set_per_process_memory_fraction in the code and its settings.",
        "Raise the cap, or remove it.",
    ),
    "host-memory": (
        "Watch free -g on the node as the job starts, and read dmesg after the failure.",
        "Ask the scheduler for more memory, use fewer loader workers, offload less, and load the model on "
        "one rank or on the meta device.",
    ),
    "kernel-scratch": (
        "Find the kernel's name in the lines under the message.",
        "Use smaller blocks in that kernel, or raise --xla_tpu_scoped_vmem_limit_kib in LIBTPU_INIT_ARGS.",
    ),
    "corrupt-size": (
        "Run with CUDA_LAUNCH_BLOCKING=1 and TORCH_DISTRIBUTED_DEBUG=DETAIL.",
        "Look for ranks that call different collectives, or for a size read from an unset tensor.",
    ),
}


def suspect(
    cause: str, certainty: Certainty, evidence: str, explains_s: float | None = None, *, fix: str = ""
) -> Suspect:
    test, usual_fix = CAUSES[cause]
    cost = None if explains_s is None else max(float(explains_s), 0.0)
    return Suspect(cause, certainty, cost, evidence, test, fix or usual_fix)
