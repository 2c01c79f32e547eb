"""A seeded sample of torchtitan's legal layouts, on which the estimate must agree with a rehearsal."""

import random
from functools import cache
from itertools import cycle, islice

from jobs import sample_jobs

from meshplan.catalog.models import model_named
from meshplan.engine.support import as_run
from meshplan.search.request import PlanRequest

# Untied, tied with normed heads, with biases, with few wide experts, and with many narrow ones.
MODELS = "llama-3-8b", "qwen3-0.6b", "qwen2.5-7b", "mixtral-8x7b", "qwen3-30b-a3b"


def tolerance(figure):
    return 0.05 if figure == "peak_bytes" else 0.01


def misses(rehearsal):
    """The figures that are out of tolerance, with the estimate's relative error."""
    pairs = rehearsal.beside_estimate().items()
    errors = {figure: (theirs - ours) / max(ours, 1) for figure, (ours, theirs) in pairs}
    return {figure: error for figure, error in errors.items() if abs(error) > tolerance(figure)}


def fills_pipeline(job):
    """With fewer microbatches, chunks finish in turn and the estimate of memory is rougher."""
    return job.layout.pp == 1 or job.microbatches >= 2 * job.layout.pp


def sample(count, seed, *, layers, chips, batch, wanted):
    """Pairs of a job and a stage. Fake tensors make width free, so only the depth is cut, to `layers`."""
    chance, drawn = random.Random(seed), []
    for name in cycle(MODELS):
        request = {
            "model": model_named(name).to_dict() | ({"layers": layers} if layers else {}),
            "cluster": {"hardware": "h100", "chips": chips},
            "workload": {"seq_len": chance.choice([2048, 4096, 8192, 32768]), "global_batch": batch},
            "trainers": ["torchtitan"],
            "stack": {"tp_overlap": False},
        }
        jobs = filter(wanted, sample_jobs(PlanRequest.parse(request), 50, chance.getrandbits(32)))
        drawn += [(as_run(job), chance.randrange(job.layout.pp)) for job in islice(jobs, 1)]
        if len(drawn) == count:
            return drawn


@cache
def small_sample(count, seed):
    def wanted(job):
        return fills_pipeline(job) and job.microbatches <= 8

    return sample(count, seed, layers=8, chips=16, batch=16, wanted=wanted)
