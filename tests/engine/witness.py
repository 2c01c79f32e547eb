"""A seeded sample of torchtitan's legal layouts, on which the estimate must agree with a rehearsal."""

import random

from meshplan.catalog.models import model_named
from meshplan.engine.support import MATCHING_STACK
from meshplan.search.request import PlanRequest
from meshplan.search.space import sample_jobs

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
    return job.layout.pp == 1 or job.microbatches >= 2 * job.layout.pp


def sample(count, seed, *, layers, chips, batch, wanted=fills_pipeline):
    """Pairs of a job and a stage. Fake tensors make width free, so only the depth is cut, to `layers`."""
    chance, drawn = random.Random(seed), []
    for index in range(count):
        model = model_named(MODELS[index % len(MODELS)]).to_dict()
        request = PlanRequest.parse(
            {
                "model": model | ({"layers": layers} if layers else {}),
                "cluster": {"hardware": "h100", "chips": chips},
                "workload": {"seq_len": chance.choice([2048, 4096, 8192, 32768]), "global_batch": batch},
                "trainers": ["torchtitan"],
                "stack": {"compile": False, "tp_overlap": False},
            }
        )
        job = next(filter(wanted, sample_jobs(request, 200, chance.getrandbits(32))))
        drawn.append((job.model_copy(update={"stack": MATCHING_STACK}), chance.randrange(job.layout.pp)))
    return drawn
