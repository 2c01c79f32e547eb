"""One rank of a job: its share of the model, and a training step."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.functional import cross_entropy

from meshplan.engine.context_parallel import span_of
from meshplan.engine.data_parallel import before_microbatch, share_weights
from meshplan.engine.expert_parallel import spread_experts
from meshplan.engine.meshes import build_meshes, local
from meshplan.engine.model import SECOND_COPY, Chunk
from meshplan.engine.optimizer import AdamW
from meshplan.engine.pipeline_parallel import build_schedule, layers_of_stage, sum_tied_gradients
from meshplan.engine.recompute import recompute_layers
from meshplan.engine.tensor_parallel import sharded_loss, split_tensors, whole_vocabulary
from meshplan.spec.job import Job

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    """Built without memory; `allocate` then gives it some. Every rank makes the same calls."""

    def __init__(self, job: Job, device: torch.device, *, balanced: bool = False) -> None:
        layout, dtype = job.layout, DTYPES[job.workload.precision]
        self.job, self.device = job, device
        self.meshes = meshes = build_meshes(layout, device.type)
        self.tp, self.pp = meshes.dense["tp"], meshes.dense["pp"]
        self.span = span_of(job.workload.seq_len, job.model.head_dim, meshes.tokens["cp"], device)
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        chunks = {}
        for index, layers in layers_of_stage(job, self.pp.get_local_rank()).items():
            ends = {"first": index == 0, "last": index == layout.pp * layout.vpp - 1}
            with torch.device("meta"):
                chunks[index] = chunk = Chunk(job.model, layers, self.span, balanced=balanced, **ends)
            spread_experts(chunk, meshes.sparse)
            split_tensors(chunk, self.tp, sp=layout.sp)
            recompute_layers(chunk, job.model, layout.recompute)
            share_weights(chunk, meshes, job, precision)
        self.chunks = list(chunks.values())
        self.schedule = (
            build_schedule(job, chunks, self.pp, device, dtype, self._loss) if layout.pp > 1 else None
        )

    def allocate(self) -> None:
        weights: dict[str, Tensor] = {}
        for chunk in self.chunks:
            chunk.to_empty(device=self.device)
            weights |= {
                name + SECOND_COPY * (name in weights): each for name, each in chunk.weights().items()
            }
        self.optimizer = AdamW(weights, self.job.cluster.chips // self.job.layout.pp)

    def our_share(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's inputs and targets, from the step's sequences of seq_len + 1 tokens."""
        layout = self.job.layout
        sequences = batch.chunk(layout.dp)[dist.get_rank() // (layout.tp * layout.cp) % layout.dp]
        inputs, targets = (self.span.take(each) for each in (sequences[:, :-1], sequences[:, 1:]))
        return inputs.to(self.device), targets.to(self.device)

    def backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Accumulate the step's gradients. Returns our part of the loss, which is 0 without the head."""
        total = torch.zeros((), device=self.device)
        if self.schedule is None:
            size = self.job.layout.micro_batch
            for start in range(0, len(inputs), size):
                pair = inputs[start : start + size], targets[start : start + size]
                total += self.microbatch(*pair, last=start + size == len(inputs))
            return total
        losses: list[Tensor] = []
        with sharded_loss(self.tp):
            self.schedule.step(inputs, target=targets, losses=losses, return_outputs=False)
        if self.job.model.tied:
            sum_tied_gradients(self.chunks, self.pp)
        return sum((loss.detach() for loss in losses), total)

    def microbatch(self, inputs: Tensor, targets: Tensor, *, last: bool) -> Tensor:
        """Forward and backward, where there is no pipeline."""
        before_microbatch(self.chunks[0], self.job.layout.zero, last=last)
        with sharded_loss(self.tp):
            loss = self._loss(self.chunks[0](inputs), targets)
            torch.autograd.backward(loss)
        return loss.detach()

    def update(self, step: int, rate: float, loss: Tensor) -> Tensor:
        """Clip and apply the gradients. Returns the mean loss of the whole step."""
        # A tied embedding counts once in the norm, so the copy that belongs to the head is left out.
        tied_copy = "embedding.weight" + SECOND_COPY * bool(self.chunks[0].embedding)
        squares = sum(self.optimizer.square_norm(without=tied_copy), torch.zeros_like(loss))
        totals = torch.stack([loss / self.tp.size(), squares])
        dist.all_reduce(totals)
        self.optimizer.update(step, rate, totals[1].sqrt())
        return totals[0]

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = whole_vocabulary(logits.float(), self.job.model.vocab, self.tp)
        return local(cross_entropy(logits, targets.flatten(), reduction="sum")) / self.job.workload.tokens
