"""Training from the command line: its data, rows, checkpoints and failures."""

import json
import multiprocessing
import os
import pickle
import shutil
import time
from functools import partial
from pathlib import Path

import pytest
from engine import tasks
from engine.jobs import case, small_job

from meshplan.engine.launch import RankFailedError, World, launch
from meshplan.engine.run import Settings, prepare, train

pytestmark = pytest.mark.engine

ROOT = Path(__file__).resolve().parents[2]
STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


def prepared(text, **settings):
    job = case(text)
    return prepare(job, World(job.cluster.chips, "cpu"), Settings(**settings))


def test_loss_on_real_text_falls_and_the_row_is_a_measured_run(cli, job_file, tmp_path):
    row, profile = tmp_path / "row.json", tmp_path / "profile.json"
    job = job_file(case("dense dp=2 micro_batch=4 seq_len=32 precision=bf16"))
    outcome = cli(
        "run", job, "--steps", 40, "--text", ROOT / "LICENSE", "--learning-rate", 0.01, "-o", row, "--json"
    )
    losses = outcome.json["losses"]
    assert "gloo on loopback" in outcome.err
    assert losses[0] == pytest.approx(5.545, abs=0.1)  # the logarithm of 256
    assert max(losses[-5:]) < 3.6
    written = json.loads(row.read_text())
    assert written["measured"]["step_time_s"] == outcome.json["step_time_s"]
    assert written["cluster"]["hardware"]["name"].endswith("-cpu")
    assert cli("validate", row).status == 0
    assert cli("calibrate", "--probe", "--runs", row, "-o", profile).status == 0
    probed = json.loads(profile.read_text())
    assert probed["hardware"] == written["cluster"]["hardware"]["name"]
    assert {"fp32_flops", "hbm_bandwidth"} <= set(probed["figures"])
    assert len({link["collective"] for link in probed["links"]}) == 5
    assert cli("estimate", row, "--profile", profile, "--json").json["step_time_s"] > 0


def test_shrink_runs_a_large_job(cli, job_file):
    job = {
        "model": "qwen3-235b-a22b",
        "cluster": {"hardware": "h100", "chips": 512},
        "workload": {"seq_len": 4096, "global_batch": 4096, "precision": "fp8"},
        "layout": {"pp": 8, "vpp": 3, "ep": 32},
    }
    result = cli("run", job_file(job), "--shrink", "--steps", 2, "--json").json
    assert len(result["losses"]) == 2
    assert [result["job"]["layout"][key] for key in ("dp", "tp", "pp", "vpp", "ep")] == [2, 1, 2, 2, 2]


def test_the_rate_warms_up_and_decays():
    rates = [Settings(steps=100, learning_rate=1.0).rate(step) for step in range(100)]
    assert [rates[step] for step in (0, 4, 9, 54, 99)] == pytest.approx([0.1, 0.5, 1, 0.55, 0.1])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ornate dp=2 micro_batch=4", "ornate tp=2 pp=2 schedule=zbv micro_batch=4"),
        ("ornate dp=2 tp=2 micro_batch=4", "ornate pp=2 micro_batch=4"),
        ("sparse dp=2 ep=2 micro_batch=4", "sparse tp=2 etp=2 zero=0 micro_batch=8"),
    ],
)
def test_a_checkpoint_resumes_under_another_layout(first, second, tmp_path):
    whole = train(prepared(first, steps=5, learning_rate=0.01, checkpoint=tmp_path, save_every=2))
    again = prepared(second, steps=5, learning_rate=0.01, resume=tmp_path / "step-2")
    assert again.notes == ()
    assert train(again).losses == pytest.approx(whole.losses[2:], rel=1e-5)


def test_a_stored_checkpoint_still_opens(cli):
    result = cli("run", STORED / "job.json", "--steps", 4, "--resume", STORED / "step-2", "--json").json
    assert result["losses"] == pytest.approx(json.loads((STORED / "losses.json").read_text())[2:], rel=1e-5)


def test_a_checkpoint_cannot_run_code_and_damage_is_named(cli, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name, contents in ((".metadata", pickle.dumps(Hostile())), ("__0_0.distcp", b"cut short")):
        folder = shutil.copytree(STORED / "step-2", tmp_path / f"bad{name}")
        (folder / name).write_bytes(contents)
        outcome = cli("run", STORED / "job.json", "--steps", 4, "--resume", folder)
        assert (outcome.status, "damaged" in outcome.err) == (2, True)
    assert not (tmp_path / "ran").exists()


def test_resuming_refuses_what_cannot_go_on(cli, job_file, tmp_path):
    same, saved = STORED / "job.json", STORED / "step-2"
    for arguments, cause in [
        ((job_file(small_job()), "--resume", saved), "Resume with the same model"),
        ((same, "--resume", saved, "--steps", 2), "has done 2"),
        ((same, "--resume", tmp_path), "holds no checkpoint"),
        ((same, "--checkpoint", STORED, "--steps", 2), "--force"),
        ((same, "--checkpoint", same), "not a writable folder"),
    ]:
        outcome = cli("run", *arguments)
        assert (outcome.status, cause in outcome.err) == (2, True), outcome.err


def check_stopped_and_resumable(failing, folder, last_saved):
    start = time.monotonic()
    with pytest.raises(RankFailedError, match=r"Rank 1 was killed by SIGKILL\. All ranks have been stopped"):
        failing()
    assert time.monotonic() - start < 30
    assert multiprocessing.active_children() == []
    resumed = train(prepared("dense micro_batch=8", steps=last_saved + 1, resume=folder, checkpoint=folder))
    assert (resumed.first_step, len(resumed.losses)) == (last_saved, 1)


def test_a_rank_killed_in_mid_step_stops_the_rest(tmp_path):
    def kill(event):
        if event[0] == 3:
            next(each for each in multiprocessing.active_children() if each.name == "Rank 1").kill()

    train(prepared("dense micro_batch=8", steps=1, checkpoint=tmp_path))
    run = prepared("dense dp=2 pp=2", steps=10_000, resume=tmp_path, checkpoint=tmp_path)
    check_stopped_and_resumable(partial(train, run, kill), tmp_path, last_saved=1)


def test_a_rank_killed_in_mid_save_leaves_the_last_checkpoint(tmp_path):
    run = prepared("dense dp=2 micro_batch=4", steps=10, checkpoint=tmp_path, save_every=2)
    failing = partial(launch, partial(tasks.die_in_second_save, run), run.world)
    check_stopped_and_resumable(failing, tmp_path, last_saved=2)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["step-2", "step-3"]


def test_ctrl_c_in_mid_save_leaves_no_draft(tmp_path, monkeypatch):
    def interrupted(*_):
        (tmp_path / ".unfinished").mkdir()
        raise KeyboardInterrupt

    monkeypatch.setattr("meshplan.engine.run.launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(prepared("dense micro_batch=8", steps=1, checkpoint=tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_an_error_on_one_rank_is_reported():
    with pytest.raises(RankFailedError, match="Rank 1 failed: MemoryError: no room"):
        launch(tasks.fail_on_rank_one, World(2, "cpu"))
    assert multiprocessing.active_children() == []
