"""Jobs and searches for tests, from a few keywords."""

import random

from meshplan.catalog.models import model_named
from meshplan.search.request import PlanRequest
from meshplan.search.sample import each_row, sample
from meshplan.search.trees import trees_of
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
    """Different legal layouts, with their switches, in a random order."""
    drawn = sample(trees_of(search)[0], count, seed)
    jobs = [tree.space.job(row) for tree, rows in drawn for row in each_row(rows)]
    random.Random(seed).shuffle(jobs)
    return jobs
