"""Trained parameters and peak memory agree with transformers, TRL and PEFT, run at full width.

benchmarks/transformers_memory.py takes a larger, seeded sample.
"""

import pytest
from jobs import job
from transformers_witness import PYTHON, priced, shallow, witnessed

from meshplan.handoff.trainer_rehearsal import rehearse_with_trainer

pytestmark = pytest.mark.peers


def tuning(name, chips=1, **keys):
    return job(shallow(name, 2), chips=chips, seq_len=4096, batch=2 * chips, framework="transformers", **keys)


CASES = {
    "full, as replicas": tuning("qwen3-0.6b", 4, optimizer_state="8bit"),
    "LoRA on fused matrices": tuning("phi-4", lora=16, loss="chunked"),
    "QLoRA with Liger": tuning(
        "llama-3-8b", lora={"rank": 16, "base": "4bit"}, recompute="full", fused_kernels=True
    ),
    "LoRA on experts": tuning("qwen3-30b-a3b", lora=8),
    "full, under FSDP": tuning("llama-3.2-1b", 8, zero=3, loss="chunked", recompute="full"),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return dict(zip(CASES, witnessed(list(CASES.values()), tmp_path_factory.mktemp("witness")), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_parameters_are_exact_and_the_peak_is_within_3_percent(answers, name):
    ours, theirs = priced(CASES[name]), answers[name]
    assert "refused" not in theirs, theirs["refused"]
    assert ours["trained_params"] == theirs["trained_params"]
    assert ours["peak_bytes"] == pytest.approx(theirs["peak_bytes"], rel=0.03)


def test_a_rehearsal_with_the_trainer_shows_progress_and_its_peak():
    progress = []
    result = rehearse_with_trainer(tuning("llama-3.2-1b", lora=8), str(PYTHON), on_progress=progress.append)
    assert (result.refused, progress[-1]) == (None, "step 2 of 2")
    assert result.peak_bytes == pytest.approx(result.estimated_bytes, rel=0.03)
