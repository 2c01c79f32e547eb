"""Nearby plans, ranges of batches, spare nodes, deadlines and phases."""

import json
import random
from math import gcd
from pathlib import Path

import pytest
import yaml
from jobs import request

from meshplan.errors import InputError
from meshplan.search.deadline import clusters_for_deadline
from meshplan.search.nearby import promising_counts
from meshplan.search.rank import search
from meshplan.search.scaling import RunTerms, scaling_table
from meshplan.search.winner import fastest

STORED = Path(__file__).parents[1] / "compatibility" / "stored" / "phases-v1.yaml"
SMALL = ["plan", "llama-3.2-1b", "--hardware", "h100", "--seq-len", 4096, "--trainer", "megatron"]


def test_a_lost_node_suggests_another_batch_and_idle_chips():
    ranking = search(request("llama-3-70b", chips=504, batch=512, trainers=["megatron"]))
    found = {(plan.job.cluster.chips, plan.job.workload.global_batch) for plan in ranking.nearby}
    assert (504, 504) in found
    assert any(chips < 504 and chips % 8 == 0 and batch == 512 for chips, batch in found)
    assert all(
        plan.estimate.tokens_per_s > 1.05 * ranking.plans[0].estimate.tokens_per_s for plan in ranking.nearby
    )


def test_a_cluster_that_divides_well_has_nothing_nearby():
    assert search(request()).nearby == ()


def test_a_batch_that_cannot_be_spread_is_named_as_the_cause():
    with pytest.raises(InputError, match=r"a batch of 64 sequences over 24 chips\. A batch of 72"):
        search(request(hardware="tpu-v5p", chips=24))


def test_no_count_that_is_passed_over_shares_factors_better():
    chance = random.Random(0)
    for _ in range(50):
        low, other = chance.randrange(1, 500), chance.randrange(1, 2000)
        high = low + chance.randrange(200)
        kept = promising_counts(low, high, other)
        assert all(low <= each <= high for each in kept)
        for count in range(low, high + 1):
            assert any(each >= count and gcd(each, other) % gcd(count, other) == 0 for each in kept)


def test_a_range_of_batches_is_ranked_by_tokens_a_second(cli):
    found = cli(*SMALL, "--chips", 24, "--batch-tokens", "3Mi..5Mi", "--json").json
    speeds = [plan["estimate"]["tokens_per_s"] for plan in found["plans"]]
    assert speeds == sorted(speeds, reverse=True)
    assert all(768 <= plan["job"]["workload"]["global_batch"] <= 1280 for plan in found["plans"])
    plain = fastest(request("llama-3.2-1b", chips=24, seq_len=4096, batch=1024, trainers=["megatron"]))
    assert speeds[0] > plain.estimate.tokens_per_s
    assert any("critical batch" in note for note in found["notes"])
    assert "smaller end first" in cli(*SMALL, "--chips", 24, "--batch", "64..32").err


def test_spare_nodes_are_left_out_and_paid_for(cli):
    flags = "--batch", 64, "--tokens", "1T", "--json"
    spared, plain = (
        cli(*SMALL, *more, *flags).json for more in (["--chips", 24, "--spare-nodes", 1], ["--chips", 16])
    )
    assert spared["plans"] == plain["plans"]
    assert spared["run"]["cost"] == pytest.approx(plain["run"]["cost"] * 24 / 16)


def test_a_deadline_gives_the_smallest_and_the_cheapest_of_all_whole_nodes():
    terms, keys = RunTerms(1e12), {"batch": 256, "trainers": ["megatron"]}
    found = clusters_for_deadline(request(**keys), 30, terms)
    rows = scaling_table([request(chips=chips, **keys) for chips in range(8, 129, 8)], terms=terms)
    in_time = [row for row in rows if row.run and row.run.days <= 30]
    assert found.smallest.chips == in_time[0].chips
    assert found.cheapest.run.cost == pytest.approx(min(row.run.cost for row in in_time))
    by_days = sorted(found.frontier, key=lambda row: -row.run.days)
    assert [row.run.cost for row in by_days] == sorted(row.run.cost for row in by_days)


def test_a_hopeless_deadline_still_gives_a_cluster_that_works():
    row = clusters_for_deadline(
        request("gpt2", seq_len=1024, trainers=["megatron"]), 1e-4, RunTerms(1e12)
    ).smallest
    assert row.plan.estimate.fits
    assert row.run.days > 1e-4


def test_a_deadline_keeps_to_what_the_slices_can_hold():
    found = clusters_for_deadline(request(hardware="tpu-v5e", cluster={"slices": 2}), 0.5, RunTerms(1e11))
    assert found.smallest.chips <= 2 * 256


def test_assumed_prices_call_no_chip_cheaper(cli):
    flags = [*SMALL, "--hardware", "a100-80gb", "--batch", 64, "--tokens", "100B", "--days", 3]
    assumed, found = cli(*flags).out, cli(*flags, "--json").json
    assert "break even" in assumed
    assert "cheapest of all" not in assumed
    h100, a100 = (row["run"] for row in found["cheapest"])
    assert found["break_even_prices"]["a100-80gb"] * a100["chip_hours"] == pytest.approx(h100["cost"])
    assert "cheapest of all is" in cli(*flags, "--price", "h100=9,a100-80gb=1").out


def test_stored_phases_are_planned_totalled_and_exported(cli, tmp_path):
    run = cli("plan", STORED, "--export", tmp_path, "--price", 2, "--json").json
    main, long = (phase["plan"]["job"] for phase in run["phases"])
    assert long["workload"] == {
        "seq_len": 32768,
        "global_batch": 64,
        "precision": "fp8",
        "document_len": 8192,
    }
    assert main["recipe"]["optimizer_state"] == "bf16"
    seconds = sum(
        phase["run"]["tokens"] / phase["plan"]["estimate"]["tokens_per_s"] for phase in run["phases"]
    )
    assert (run["tokens"], run["days"]) == (110e9, pytest.approx(seconds / 86400, rel=0.01))
    assert run["cost"] == pytest.approx(run["days"] * 24 * 8 * 2)
    assert sorted(path.parent.name for path in tmp_path.glob("*/launch.sh")) == ["01-main", "02-long"]


def test_a_ramp_keeps_its_layout(cli, tmp_path):
    phases = [{"tokens": "1B", "seq_len": 8192, "batch": 192}, {"tokens": "1T", "batch": 256}]
    (tmp_path / "run.json").write_text(json.dumps({"model": "llama-3-8b", "phases": phases}))
    run = cli("plan", tmp_path / "run.json", "--hardware", "h100", "--chips", 16, "--json").json
    assert run["phases"][1]["keeps_layout"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade meshplan"),
        ({"phases": [{"tokens": "1B"}]}, "In phase 1: it needs seq_len"),
        ({"phases": [{"tokens": "1B", "seqlen": 1}]}, "Did you mean seq_len"),
        ({"phases": [{"tokens": "1B"}] * 33}, "at most 32"),
    ],
)
def test_a_bad_file_of_phases_says_why(cli, tmp_path, change, message):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(yaml.safe_load(STORED.read_text()) | change))
    done = cli("plan", tmp_path / "run.yaml")
    assert (done.status, message in done.err) == (2, True), done.err


def test_no_phase_is_exported_if_a_later_one_would_replace_a_file(cli, tmp_path):
    assert cli("plan", STORED, "--export", tmp_path / "first").status == 0
    last = max((tmp_path / "first").iterdir())
    (tmp_path / "second").mkdir()
    last.rename(tmp_path / "second" / last.name)
    done = cli("plan", STORED, "--export", tmp_path / "second")
    assert (done.status, "already exists" in done.err) == (2, True)
    assert [each.name for each in (tmp_path / "second").iterdir()] == [last.name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cluster": {"hardware": "h100", "chips": "many"}}, "meshplan: cluster.chips: 'many'"),
        ({"phases": [{"name": "a\nb", "tokens": "1B", "seq_len": 1024, "batch": 8}]}, "holds a line break"),
    ],
)
def test_a_fault_in_a_file_of_phases_is_placed_where_it_is(cli, tmp_path, change, message):
    (tmp_path / "run.json").write_text(json.dumps(yaml.safe_load(STORED.read_text()) | change))
    done = cli("plan", tmp_path / "run.json")
    assert (done.status, message in done.err) == (2, True)
