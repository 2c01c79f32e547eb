"""What the ranks of a test do. They are other processes, so this is a module that they can import."""

import os
import signal
import time
from itertools import count

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.tensor import DTensor

from meshplan.engine.corpus import batch_of, corpus_for
from meshplan.engine.meter import Meter
from meshplan.engine.model import SECOND_COPY
from meshplan.engine.rehearse import tally_step, without_vote
from meshplan.engine.run import train_rank
from meshplan.engine.trainer import Trainer

SEED, RATE = 3, 1e-3


def batch(job, step):
    return torch.from_numpy(batch_of(corpus_for(job, None, SEED), job.workload, SEED, step))


def _ready(job, device, **options):
    trainer = Trainer(job, device, **options)
    trainer.allocate()
    for chunk in trainer.chunks:
        chunk.initialise(SEED)
    return trainer


def _from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def two_steps(job, device, _report):
    """The losses of two steps, and the whole gradients of the first as each rank has them."""
    trainer, losses, gradients = _ready(job, device), [], {}
    for step in range(2):
        loss = trainer.backward(*trainer.our_share(batch(job, step)))
        for name, weight in trainer.optimizer.weights.items() if step == 0 else ():
            whole = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
            gradients[name.removesuffix(SECOND_COPY)] = whole.cpu().numpy().copy()
        losses.append(trainer.update(step, RATE, loss).item())
    return losses, _from_every_rank(gradients)


class PatientMeter(Meter):
    """Gloo's threads let go of a finished collective's tensors a moment late, so give them that moment."""

    expected = 0

    def new_peak(self):
        deadline = time.monotonic() + 2
        while self.peak_bytes <= self.expected < self.live_bytes and time.monotonic() < deadline:
            time.sleep(0.001)
        super().new_peak()


def metered_step(job, rehearsed_peaks, device, _report):
    trainer = _ready(job, device, balanced=True)
    meter = PatientMeter(trainer.meshes.group_axes())
    meter.expected = rehearsed_peaks[trainer.pp.get_local_rank()]
    with without_vote():
        tally = tally_step(trainer, *trainer.our_share(batch(job, 0)), meter)
    return _from_every_rank(tally)


def die_in_second_save(prepared, device, report):
    """Rank 1 is killed once it has written its share, before the checkpoint is whole."""
    write, saves = FileSystemWriter.write_data, count(1)

    def write_then_die(*arguments):
        written = write(*arguments)
        if next(saves) == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    FileSystemWriter.write_data = write_then_die
    return train_rank(prepared, device, report)


def fail_on_rank_one(_device, _report):
    if dist.get_rank() == 1:
        raise MemoryError("no room")
    dist.barrier()


def gather_many_at_once(rounds, _device, _report):
    """The sum of all that was gathered, with 16 gathers in flight at a time."""
    group, ours, total = dist.group.WORLD, torch.full((4,), dist.get_rank() + 1.0), 0
    functional = torch.ops._c10d_functional
    for _ in range(rounds):
        started = [functional.all_gather_into_tensor(ours, group.size(), group.group_name) for _ in range(16)]
        total += sum(functional.wait_tensor(each).sum().item() for each in started)
    return total, group._get_backend(torch.device("cpu")).options._threads
