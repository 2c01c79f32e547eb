"""The shapes of the operators. Measured figures are from NVIDIA's aiconfigurator-core 0.12.0."""

from dataclasses import replace

import numpy as np
import pytest
from jobs import job

from meshplan.catalog.constants import fitted_values
from meshplan.cost.attention import attention_seconds
from meshplan.cost.kernels import GemmTimer
from meshplan.cost.operations import Attention, Gemm, Passes
from meshplan.trainers.table import table_of

SHAPE = {"layers": 1, "hidden": 4096, "ffn": 4096, "heads": 32, "vocab": 1024}
DELTA_NET = {"heads": 32, "head_dim": 128, "key_heads": 16, "key_dim": 128}
LINEAR = SHAPE | {"mixers": "L", "linear_attention": DELTA_NET}


def mixer_seconds(jobs):
    work = Attention(Passes(forward=1.0), jobs.tokens * jobs.model.mixing.heads, 0.0)
    return attention_seconds(jobs, fitted_values(), work).forward


@pytest.mark.parametrize(("side", "tflops"), [(256, 39), (1024, 352)])
def test_a_small_matmul_is_as_slow_as_measured(side, tflops):
    gemm = Gemm(Passes(), 1024.0, side, side)
    burst = fitted_values() | {"gpu_sustained": 100.0}  # too short for the power limit to bind
    seconds = GemmTimer(table_of([job()]), burst).seconds(gemm)
    assert gemm.flops / seconds / 1e12 == pytest.approx(tflops, rel=0.15)


@pytest.mark.parametrize(("chip", "microseconds"), [("h100", 1293), ("b200", 1046)])
def test_gated_delta_net_takes_as_long_as_measured(chip, microseconds):
    jobs = table_of([job(LINEAR, chip, seq_len=16384, micro_batch=1)])
    assert mixer_seconds(jobs) * 1e6 == pytest.approx(microseconds, rel=0.15)


@pytest.mark.parametrize("kernel", ["flash2", "flash3"])
@pytest.mark.parametrize("model", [LINEAR, SHAPE | {"head_dim": 32, "window": 16}, SHAPE | {"head_dim": 256}])
def test_a_mixer_is_never_slower_on_a_faster_chip(model, kernel):
    jobs = table_of([job(model, attention=kernel)])
    machines = replace(jobs.machine, bf16_flops=np.geomspace(1e13, 1e16, 200))
    assert (np.diff(mixer_seconds(replace(jobs, machine=machines))) <= 0).all()
