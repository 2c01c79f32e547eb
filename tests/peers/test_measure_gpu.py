"""scripts/measure_gpu, on the CPU: its rows are read and scored, and its sample suits a real card."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from transformers_witness import PYTHON

from meshplan.errors import InputError
from meshplan.spec.cluster import Cluster

pytestmark = pytest.mark.peers  # PEFT is in the trainers' environment

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def scripts_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def measure(*arguments):
    command = [PYTHON, "-m", "scripts.measure_gpu", "--device", "cpu", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


def test_rows_of_each_trainer_are_read_scored_and_kept(cli, tmp_path):
    path = tmp_path / "runs.jsonl"
    done = measure("--jobs", "2", "--minutes", "30", "-o", path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not fitted to these runs" in done.stdout
    assert "(2 runs" in done.stdout

    written = path.read_text()
    rows = [json.loads(line) for line in written.splitlines()]
    assert [(row["stack"]["framework"], row["recipe"]["gradients"]) for row in rows] == [
        ("fsdp", "fp32"),
        ("transformers", "fp32"),
    ]
    assert rows[1]["recipe"]["lora"]["rank"] == 16
    assert all(row["measured"]["step_time_s"] > 0 for row in rows)
    assert cli("validate", path, "--json").json["by_project"]["measure-gpu"]["runs"] == 2

    again = measure("-o", path)
    assert (again.returncode, path.read_text()) == (2, written)
    assert "already exists" in again.stderr


def test_the_sample_has_a_job_on_each_side_of_capacity():
    from scripts.measure_gpu.sample import fullness_of, sample_for

    *roomy, under, over = map(fullness_of, sample_for(Cluster(hardware="rtx-4090", chips=1), 5))
    assert max(roomy) <= 0.7
    assert 0.8 < under < 1 < over < 1.2


def test_a_card_is_recognised_or_refused():
    from scripts.measure_gpu.card import Card, cluster_of

    def idle(product, gib):
        return Card(product, (gib - 0.5) * 2**30, gib * 2**30)

    assert cluster_of(idle("NVIDIA H100 80GB HBM3", 79.1), None) == Cluster(hardware="h100", chips=1)
    assert cluster_of(idle("Graphics Device", 64), "h100") == Cluster(hardware="h100", chips=1, hbm_gib=64)
    for card, reason in [
        (idle("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4.75), "--hardware"),
        (idle("Tesla V100-SXM2-32GB", 31.7), "bf16"),
        (Card("NVIDIA H200", 100 * 2**30, 140 * 2**30), "in use"),
    ]:
        with pytest.raises(InputError, match=reason):
            cluster_of(card, None)
