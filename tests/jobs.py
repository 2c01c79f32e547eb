"""Jobs and searches for tests, from a few keywords."""

import random

import numpy as np

from meshplan.catalog.models import model_named
from meshplan.search.request import PlanRequest
from meshplan.search.space import spaces_of
from meshplan.spec.job import Job, Layout, Stack
from meshplan.spec.recipe import Recipe


def _parts(model, hardware, chips, seq_len, batch, precision, keys):
    return {
        "model": model_named(model) if isinstance(model, str) else model,
        "cluster": {"hardware": hardware, "chips": chips, **keys.pop("cluster", {})},
        "workload": {"seq_len": seq_len, "global_batch": batch, "precision": precision}
        | {key: keys.pop(key) for key in ["document_len"] if key in keys},
        "layout": {key: keys.pop(key) for key in list(keys) if key in Layout.model_fields},
        "stack": {key: keys.pop(key) for key in list(keys) if key in Stack.model_fields},
        "recipe": {key: keys.pop(key) for key in list(keys) if key in Recipe.model_fields},
    } | keys


def job(model="llama-3-8b", hardware="h100", chips=8, seq_len=8192, batch=64, precision="bf16", **keys):
    return Job.parse(_parts(model, hardware, chips, seq_len, batch, precision, keys))


def request(model="llama-3-8b", hardware="h100", chips=8, seq_len=8192, batch=64, precision="bf16", **keys):
    return PlanRequest.parse(_parts(model, hardware, chips, seq_len, batch, precision, keys))


def sample_jobs(search, count, seed):
    """Legal layouts drawn evenly, without replacement."""
    grids = [(space, grid) for space in spaces_of(search)[0] for grid in space.grids]
    ends = np.cumsum([0, *(np.count_nonzero(grid.legal) for _, grid in grids)])
    jobs = []
    for drawn in random.Random(seed).sample(range(ends[-1]), min(count, ends[-1])):
        which = int(np.searchsorted(ends, drawn, side="right")) - 1
        space, grid = grids[which]
        jobs.append(space.job(grid.values(int(np.flatnonzero(grid.legal)[drawn - ends[which]]))))
    return jobs
