"""What the engine will not run, and how it shrinks a job. Nothing here starts a rank."""

import sys

import pytest
from engine.jobs import DENSE, SPARSE, small_job
from jobs import sample_jobs

from meshplan.catalog.models import model_named
from meshplan.engine import support
from meshplan.engine.corpus import batch_of, corpus_for
from meshplan.engine.shrink import shrink
from meshplan.errors import InputError
from meshplan.search.request import PlanRequest


@pytest.mark.parametrize("command", ["run", "rehearse"])
def test_without_torch_the_commands_say_how_to_get_it(cli, job_file, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "torch", None)
    outcome = cli(command, job_file(small_job()))
    assert (outcome.status, 'pip install ".[torch]"' in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("deepseek-v3", "mla"), ("gpt2", "positions"), ("gpt-oss-20b", "sinks"), ("nemotron-h-56b", "mamba")],
)
def test_other_models_are_refused_by_what_they_need(name, lacking):
    with pytest.raises(InputError, match=f"cannot build.*{lacking}"):
        support.check_model(model_named(name))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (small_job(precision="fp8"), "precision is fp8"),
        (small_job(tp=4), "kv_heads is 2"),
        (small_job(cp=2, seq_len=6), "seq_len is 6"),
        (small_job(SPARSE, dp=4, etp=4), "expert_ffn is 16"),
        (small_job(pp=2, batch=1), "at least pp"),
        (small_job(pp=2, vpp=2, batch=5), "equal rounds"),
    ],
)
def test_layouts_that_torch_cannot_run_are_refused(job, cause):
    with pytest.raises(InputError, match=cause):
        support.check_job(job, support.TRAINED)


@pytest.mark.engine
@pytest.mark.parametrize(
    "job", [small_job(dp=4096, batch=4096), small_job(model_named("llama-3.1-405b").to_dict())]
)
def test_a_job_too_large_for_the_machine_is_refused(cli, job_file, job):
    outcome = cli("run", job_file(job))
    assert (outcome.status, "--shrink" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", ["llama-3-70b", "mistral-7b", "qwen3-235b-a22b"])
def test_shrinking_keeps_the_kinds_of_parallelism(name):
    def kinds(job):
        layout = job.layout
        degrees = [getattr(layout, key) > 1 for key in ("dp", "tp", "cp", "pp", "vpp", "ep", "etp")]
        sharing = [layout.shard > 1, layout.dp > layout.shard] if layout.zero else []
        return degrees, sharing, layout.zero, layout.sp, layout.recompute, layout.schedule

    request = {
        "model": model_named(name),
        "cluster": {"hardware": "h100", "chips": 256},
        "workload": {"seq_len": 8192, "global_batch": 256},
    }
    for job in sample_jobs(PlanRequest.parse(request), 200, seed=0):
        small = shrink(job)
        support.check_job(small, support.TRAINED)
        assert kinds(small) == kinds(job)
        assert small.cluster.chips <= 32
        assert small.model.params < 2e6


def test_text_reads_the_same_however_it_was_saved(tmp_path):
    text, path = "Naïve lines\nof text.\n" * 3, tmp_path / "text.txt"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert bytes(corpus_for(small_job(), path, 0)) == text.encode()
    with pytest.raises(InputError, match="too few"):
        corpus_for(small_job(seq_len=100), path, 0)
    with pytest.raises(InputError, match="vocab is 100"):
        corpus_for(small_job(DENSE | {"vocab": 100}), path, 0)


def test_batches_are_runs_of_the_corpus_that_change_with_the_step():
    job = small_job()
    corpus = corpus_for(job, None, 0)
    first, second = (batch_of(corpus, job.workload, 0, step) for step in range(2))
    assert first.shape == (8, 17)
    assert (first != second).any()
    assert all(bytes(list(row)) in bytes(corpus) for row in first)
