"""Every scheme trains as one process does."""

from functools import partial

import numpy as np
import pytest
import torch
from engine import reference, tasks
from engine.jobs import case

from meshplan.engine import kernels
from meshplan.engine.launch import World, launch
from meshplan.engine.layers import Span
from meshplan.engine.model import Chunk

pytestmark = pytest.mark.engine

ON_TWO = [
    "dense dp=2 zero=0",
    "dense dp=2 zero=1",
    "ornate dp=2 zero=2 recompute=full",
    "dense dp=2 zero=3 micro_batch=2 recompute=selective",
    "ornate tp=2 micro_batch=2",
    "dense tp=2 sp=0 micro_batch=4 recompute=full",
    "ornate cp=2 micro_batch=2 recompute=selective",
    "sparse dp=2 ep=2 micro_batch=2 recompute=selective",
    "gated-share tp=2 etp=2 micro_batch=4",
    "dense pp=2 schedule=gpipe micro_batch=2",
    "ornate pp=2 schedule=1f1b micro_batch=2 recompute=full",
    "dense pp=2 schedule=interleaved micro_batch=2",
    "dense pp=2 schedule=zero-bubble vpp=2 micro_batch=2",
    "ornate pp=2 schedule=zbv micro_batch=2",
    "dense pp=2 schedule=dualpipe micro_batch=2",
]
ON_MORE = [
    "dense dp=4 shard=2",
    "sparse dp=2 tp=2 ep=2 sp=0 zero=0 micro_batch=2",
    "sparse cp=2 tp=2 ep=2 etp=2 micro_batch=4 recompute=full",
    "sparse dp=2 pp=2 ep=2 schedule=zbv recompute=selective",
    "dense pp=3 vpp=2 batch=6",
    "dense dp=2 tp=2 pp=2 schedule=1f1b micro_batch=2",
    "ornate dp=2 tp=2 pp=2 schedule=zbv",
    "sparse dp=2 cp=2 tp=2 ep=2 micro_batch=4",
]


def check_against_one_process(job, device, tolerance):
    losses, ranks = launch(partial(tasks.two_steps, job), World(job.cluster.chips, device))
    true_losses, true_gradients = reference.two_steps(job, device)
    assert losses == pytest.approx(true_losses, rel=tolerance)
    assert {name for rank in ranks for name in rank} == set(true_gradients)
    for name, gradient in (pair for rank in ranks for pair in rank.items()):
        true = true_gradients[name]
        assert np.abs(gradient - true).max() <= tolerance * np.abs(true).max(), name


@pytest.mark.parametrize("text", ["dense", "sparse", "ornate", *ON_TWO, *ON_MORE])
def test_losses_and_gradients_match_one_process(text):
    check_against_one_process(case(text), "cpu", 1e-5)


def test_many_collectives_in_flight_do_not_crash_gloo():
    total, workers = launch(partial(tasks.gather_many_at_once, 200), World(2, "cpu"))
    assert total == 200 * 16 * 4 * (1 + 2)
    assert workers == 1  # with two, the crash is a matter of chance


@pytest.mark.parametrize("text", ["dense", "sparse", *ON_TWO])
def test_they_match_on_gpus(text):
    job = case(text)
    if torch.cuda.device_count() < job.cluster.chips:
        pytest.skip(f"needs {job.cluster.chips} GPUs")
    check_against_one_process(job, "cuda", 1e-5)


@pytest.mark.parametrize(("starts", "window"), [([0], 0), ([0], 5), ([4, 8], 0), ([0, 12], 3)])
def test_the_gpus_attention_path_equals_the_cpus(starts, window):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 4, 16 if starts == [0] else 8, 8), torch.randn(2, 2, 2, 16, 8)
    arguments = query, key, value, starts, window
    torch.testing.assert_close(kernels.attend_in_runs(*arguments), kernels.attend(*arguments))


@pytest.mark.parametrize("name", ["llama-3-8b", "qwen2.5-0.5b", "qwen3-32b", "mistral-7b", "qwen3-30b-a3b"])
def test_it_builds_as_many_parameters_as_the_model_has(name):
    from meshplan.catalog.models import model_named

    model = model_named(name)
    with torch.device("meta"):
        chunk = Chunk(model, range(model.layers), Span([0], 1, 2, "meta"), first=True, last=True)
    chunk.tie()
    assert sum(weight.numel() for weight in chunk.parameters()) == model.params
