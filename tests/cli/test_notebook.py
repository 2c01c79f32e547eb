"""The Python API as a notebook uses it."""

import json
from pathlib import Path

import pytest

import meshplan

EXAMPLES = Path(__file__).parents[2] / "examples"
SETTING = {"hardware": "h100", "chips": 16, "seq_len": "8Ki"}


@pytest.fixture(scope="module")
def ranking():
    return meshplan.plan("llama-3-8b", **SETTING, batch_tokens="512Ki")


def test_the_batch_may_be_in_tokens(ranking):
    assert ranking.plans[0].job.workload.global_batch == 64
    budget = meshplan.plan_budget(hardware="h100", chips=8, days=1, batch_tokens="1Mi", trainer="torchtitan")
    job = budget.cluster_plan.job
    assert (job.workload.tokens, job.stack.framework) == (2**20, "torchtitan")


def test_a_plan_and_its_job_are_interchangeable(ranking):
    best = ranking.plans[0]
    assert meshplan.estimate(best).step_time_s == pytest.approx(best.estimate.step_time_s)
    assert meshplan.export_job(best) == meshplan.export_job(best.job)
    days = [meshplan.training_run(each, tokens="1T").days for each in (best, best.job)]
    assert days[0] == pytest.approx(days[1])


def test_many_jobs_may_be_a_file(ranking, tmp_path):
    path = tmp_path / "jobs.jsonl"
    path.write_text("\n".join(json.dumps(plan.job.to_dict()) for plan in ranking.plans))
    steps = [each.step_time_s for each in meshplan.estimate_many(path)]
    assert steps == pytest.approx([plan.estimate.step_time_s for plan in ranking.plans])


def test_losses_may_be_a_frame():
    class Frame:
        def to_csv(self, *, index):
            assert not index
            return (EXAMPLES / "losses.csv").read_text()

    fits = [meshplan.fit_law(losses, resamples=0) for losses in (Frame(), EXAMPLES / "losses.csv")]
    assert fits[0].law.constants == fits[1].law.constants


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: meshplan.plan_budget(), "Give flops=1e23, money='1M', target_loss=2.0, or days=30"),
        (lambda: meshplan.plan_budget(flops=1e23, experts=8), "Turn on moe too."),
        (lambda: meshplan.plan("gpt2", **SETTING), "Give either batch"),
        (lambda: meshplan.plan("gpt2", **SETTING, batch=1, batch_tokens=8192), "Give either batch"),
        (lambda: meshplan.plan("gpt2", **SETTING, batch_tokens="4M"), "Use 3997696 or 4005888"),
        (lambda: meshplan.load_hardware(["h100", "b200"]), "Call once for each"),
        (lambda: meshplan.fit_law([1, 2]), "a path or a pandas DataFrame"),
    ],
)
def test_refusals_speak_of_arguments(call, message):
    with pytest.raises(meshplan.InputError, match=message):
        call()


def test_every_result_shows_as_a_table_without_flags(ranking):
    best = ranking.plans[0]
    results = [
        ranking,
        best,
        best.estimate,
        meshplan.training_run(best, tokens="1T"),
        meshplan.plan("llama-3-70b", hardware="h100", chips=2, seq_len=8192, batch=8),
        meshplan.fit_law(EXAMPLES / "losses.csv", resamples=0),
        meshplan.plan_budget(flops=1e23),
        meshplan.rooflines("llama-3-70b", hardware="h100", batch_tokens="4Mi", dp=64, tp=8),
    ]
    for page in (result._repr_html_() for result in results):
        assert "<td" in page
        assert "--" not in page
    assert f"{best.estimate.mfu:.1%}" in ranking._repr_html_()


def test_a_name_stays_text_in_a_notebook():
    model = meshplan.load_model("llama-3-8b").to_dict() | {"name": "<b>ours"}
    assert "&lt;b&gt;ours" in meshplan.plan(model, **SETTING, batch=64)._repr_html_()


def test_a_diagnosis_names_the_cause_in_python_and_in_a_notebook():
    examples = Path(__file__).parents[2] / "examples"
    expected = meshplan.estimate(examples / "job.yaml").step_time_s
    assert meshplan.diagnose(examples / "job.yaml", step_time_s=expected).suspects == ()
    slow = meshplan.diagnose(examples / "job.yaml", step_time_s=3 * expected)
    assert slow.verdict == "slow"
    assert slow.suspects[0].cause in slow._repr_html_()


def test_calibrating_on_a_run_far_off_warns():
    job = meshplan.load_job(Path(__file__).parents[2] / "examples" / "job.yaml")
    run = job.to_dict() | {"measured": {"step_time_s": 3 * meshplan.estimate(job).step_time_s}}
    with pytest.warns(UserWarning, match="spread=True"):
        meshplan.calibrate([run])
