"""Pipeline parallelism: each rank holds some chunks of layers, and torch's schedules drive them."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from meshplan.engine.meshes import local
from meshplan.engine.model import Chunk
from meshplan.engine.support import whole_backward
from meshplan.spec.job import Job
from meshplan.spec.stages import chunk_layers, rank_of_chunk

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipe": pipelining.ScheduleDualPipeV,
}


def layers_of_stage(job: Job, stage: int) -> dict[int, range]:
    """The layers of each chunk that a stage holds, by the chunk's place in the model."""
    layout = job.layout
    counts = chunk_layers(
        job.model.layers, layout.pp * layout.vpp, layout.first_stage_less, layout.last_stage_less
    )
    return {
        index: range(end - count, end)
        for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True))
        if rank_of_chunk(index, layout.pp, layout.schedule) == stage
    }


def build_schedule(
    job: Job,
    chunks: dict[int, Chunk],
    mesh: DeviceMesh,
    device: torch.device,
    dtype: torch.dtype,
    loss: Callable[[Tensor, Tensor], Tensor],
) -> Any:
    layout = job.layout
    shape = layout.micro_batch, job.workload.seq_len // layout.cp
    # Stating what passes between stages spares torch a trial pass to find out.
    tokens = torch.empty(shape, dtype=torch.long, device="meta")
    rows = tokens.numel() // (layout.tp if layout.sp else 1)
    hidden = torch.empty(rows, job.model.hidden, dtype=dtype, device="meta", requires_grad=True)
    stages = [
        pipelining.PipelineStage(
            chunk,
            index,
            layout.pp * layout.vpp,
            device,
            input_args=hidden if index else tokens,
            output_args=hidden,
            group=mesh.get_group(),
            dw_builder=(lambda: lambda: None) if whole_backward(job) else None,
        )
        for index, chunk in chunks.items()
    ]
    held = stages[0] if layout.schedule in ("gpipe", "1f1b") else stages
    return _SCHEDULES[layout.schedule](held, job.microbatches, loss, scale_grads=False)


def sum_tied_gradients(chunks: list[Chunk], mesh: DeviceMesh) -> None:
    """The two ends of a pipeline each hold a copy of a tied embedding, and both need the same gradient."""
    copies = [each.weights()["embedding.weight"].grad for each in chunks if each.embedding or each.output]
    grads = [local(each) for each in copies if each is not None]
    if len(grads) == 2:
        grads[1].copy_(grads[0].add_(grads[1]))
    elif grads and grads[0].numel():
        theirs, peer = torch.empty_like(grads[0]), mesh.size() - 1 - mesh.get_local_rank()
        swap = [
            dist.P2POp(move, tensor, group=mesh.get_group(), group_peer=peer)
            for move, tensor in ((dist.isend, grads[0]), (dist.irecv, theirs))
        ]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        grads[0].add_(theirs)
