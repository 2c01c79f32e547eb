import json
from pathlib import Path

import pytest
from jobs import job, request

from meshplan.catalog.hardware import hardware_named
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.evidence.calibrate import check_possible
from meshplan.evidence.links import check_links
from meshplan.evidence.validate import validate
from meshplan.search.rank import search
from meshplan.spec.job import Measured
from meshplan.spec.profile import Link, Profile

EXAMPLES = Path(__file__).parents[2] / "examples"


def measured(base, slowdown=1.0, **more):
    step = slowdown * estimate_job(base).step_time_s
    return base.model_copy(update={"measured": Measured(step_time_s=step, **more)})


def profile_of(*runs, **keys):
    return Profile(hardware="h100", runs=runs, **keys)


def width(estimate):
    return estimate.step_time_range_s[1] / estimate.step_time_range_s[0]


@pytest.mark.parametrize("slowdown", [0.85, 1.3, 3.0])
def test_one_run_is_reproduced_and_narrows_the_interval(slowdown):
    run, other = measured(job(tp=2), slowdown), job("llama-3-70b", chips=64, tp=8, pp=2)
    profile = profile_of(run, spread=slowdown > 2)
    assert estimate_job(run, profile).step_time_s == pytest.approx(run.measured.step_time_s, rel=0.01)
    moved = estimate_job(other, profile).step_time_s / estimate_job(other).step_time_s
    assert abs(moved - slowdown) < abs(1 - slowdown) / 2
    assert (
        width(estimate_job(run, profile)) < width(estimate_job(other, profile)) < width(estimate_job(other))
    )


@pytest.mark.parametrize("slowdown", [2.0, 5.0])
def test_a_run_far_outside_the_interval_is_warned_of_and_moves_only_its_own_work(cli, tmp_path, slowdown):
    run, others = measured(job(tp=2), slowdown), [job("llama-3-70b", chips=64, tp=8, pp=2), job(chips=64)]
    (tmp_path / "run.json").write_text(json.dumps(run.to_dict()))

    def calibrated(*flags):
        done = cli("calibrate", "--runs", tmp_path / "run.json", "-o", tmp_path / "p.json", "--force", *flags)
        assert "meshplan diagnose" in done.err
        return Profile.parse(json.loads((tmp_path / "p.json").read_text()))

    kept, spread = calibrated(), calibrated("--spread")
    assert estimate_job(run, kept).step_time_s == pytest.approx(run.measured.step_time_s, rel=0.01)
    for other in others:
        assert estimate_job(other, kept).step_time_s == pytest.approx(estimate_job(other).step_time_s)
        assert estimate_job(other, spread).step_time_s > 1.5 * estimate_job(other).step_time_s
    best = search(request(), kept).plans[0]
    assert best.estimate.step_time_s == pytest.approx(slowdown * estimate_job(best.job).step_time_s, rel=0.05)


def test_a_two_node_all_reduce_is_only_an_upper_limit():
    tree = Link(collective="all_reduce", chips=16, nodes=2, latency_s=5e-5, bus_bandwidth=450e9)
    gather, asked = (
        tree.model_copy(update={"collective": "all_gather", "bus_bandwidth": 350e9}),
        job(chips=16, dp_overlap=False),
    )
    assert "up to twice the network's speed" in check_links([tree], hardware_named("h100"))[0]
    assert check_links([tree, gather], hardware_named("h100")) == []
    assert (
        estimate_job(asked, profile_of(links=(tree,))).breakdown_s.dp
        >= 0.99 * estimate_job(asked).breakdown_s.dp
    )


def test_runs_reveal_a_slow_link_and_leave_the_rest_alone():
    def on_slow_links(**keys):
        truth = estimate_job(job(cluster={"overrides": {"scale_up_bandwidth": 3e11}}, **keys)).step_time_s
        return job(**keys).model_copy(update={"measured": Measured(step_time_s=truth)})

    profile, unseen = (
        profile_of(*(on_slow_links(tp=tp) for tp in (1, 2, 8))),
        on_slow_links(tp=4, micro_batch=2),
    )
    before, after = (
        abs(estimate_job(unseen, each).step_time_s / unseen.measured.step_time_s - 1)
        for each in (None, profile)
    )
    assert after < before / 2


def test_measured_memory_moves_the_estimate():
    peak = 1.15 * estimate_job(job(tp=2)).memory.allocated_gib
    run = measured(job(tp=2), peak_memory_gib=peak, memory_kind="allocated")
    assert estimate_job(run, profile_of(run)).memory.allocated_gib == pytest.approx(peak, rel=0.03)


def test_a_search_and_an_estimate_agree_under_a_profile():
    profile = profile_of(measured(job(tp=2), 1.2), measured(job(framework="torchtitan"), 0.9))
    plans = search(request(top=20), profile).plans
    times = [plan.estimate.step_time_s for plan in plans]
    assert times == sorted(times)
    assert times == pytest.approx([estimate_job(plan.job, profile).step_time_s for plan in plans])


def test_a_profile_of_another_chip_is_not_applied_and_says_so():
    other = job(hardware="b200")
    estimate = estimate_job(other, profile_of(measured(job(), 2)))
    assert estimate.step_time_s == estimate_job(other).step_time_s
    assert "not applied to b200" in estimate.notes[-1]


def test_a_measured_link_is_reproduced():
    link = Link(collective="all_gather", chips=16, nodes=2, latency_s=5e-5, bus_bandwidth=20e9)
    asked = job(chips=16, framework="torchtitan", zero=2, batch=16, dp_overlap=False)
    # Weights are gathered in 2 bytes and gradients reduced in 4, each over 15/16 of the ring.
    expected = 8.03e9 * 6 * 15 / 16 / 20e9
    assert estimate_job(asked, profile_of(links=(link,))).breakdown_s.dp == pytest.approx(expected, rel=0.01)


def test_links_are_held_against_the_specification():
    def check(bandwidth):
        link = Link(collective="all_gather", chips=8, nodes=1, latency_s=1e-5, bus_bandwidth=bandwidth)
        return check_links([link], hardware_named("h100"))

    assert check(350e9) == []
    assert "far below" in check(90e9)[0]
    with pytest.raises(InputError, match="more than the links of h100"):
        check(900e9)


def test_every_real_nccl_file_calibrates(cli, shared, tmp_path):
    chips = {"a100": "a100-80gb", "gh200": "h200"}
    for path in sorted((shared / "cluster-logs" / "nccl").glob("*.txt")):
        name = path.name.split("_")[0]
        size = ["--chips", 72, "--nodes", 18, "--collective", "all_reduce"] if "partial" in path.name else []
        done = cli(
            "calibrate",
            "--nccl",
            path,
            "--hardware",
            chips.get(name, name),
            *size,
            "-o",
            tmp_path / path.name,
            "--json",
        )
        assert done.json["links"], path.name


def test_the_command_joins_a_log_and_a_test_and_pricing_takes_the_profile(cli, tmp_path):
    ran, profile = EXAMPLES / "job.yaml", tmp_path / "profile.json"
    summary = cli(
        "calibrate",
        "--log",
        EXAMPLES / "megatron.log",
        "--job",
        ran,
        "--nccl",
        EXAMPLES / "nccl-tests.txt",
        "-o",
        profile,
        "--json",
    ).json
    assert summary["after"]["median_error"] < summary["before"]["median_error"]
    step = cli("estimate", ran, "--profile", profile, "--json").json["step_time_s"]
    assert step == pytest.approx(summary["runs"][0]["measured_s"], rel=0.01)
    assert "already exists" in cli("calibrate", "--runs", ran, "-o", profile).err


def test_a_launch_script_serves_as_the_job_of_a_log(cli, tmp_path):
    cli("export", EXAMPLES / "job.yaml", "-o", tmp_path)
    asked = ["calibrate", "--log", EXAMPLES / "megatron.log", "--json", "--job"]
    by_script = cli(*asked, tmp_path / "launch.sh", "-o", tmp_path / "a.json").json
    assert by_script["before"] == cli(*asked, EXAMPLES / "job.yaml", "-o", tmp_path / "b.json").json["before"]


@pytest.mark.parametrize(
    ("measurement", "message"),
    [
        (None, "has no measurement"),
        ({"step_time_s": 0.5}, "of the peak of h100"),
        ({"step_time_s": 6409}, "in milliseconds"),
        ({"peak_memory_gib": 5e4}, "Check the unit"),
    ],
)
def test_what_cannot_have_been_measured_is_refused(cli, tmp_path, measurement, message):
    (tmp_path / "run.json").write_text(json.dumps(job(measured=measurement).to_dict()))
    done = cli("calibrate", "--runs", tmp_path / "run.json", "-o", tmp_path / "profile.json")
    assert (done.status, message in done.err) == (2, True)
    assert not (tmp_path / "profile.json").exists()


def test_one_run_in_the_wrong_unit_does_not_carry_its_twins_away():
    slipped = profile_of(*[measured(job())] * 3, measured(job(), 1000))
    assert estimate_job(job(), slipped).step_time_s < 1.5 * estimate_job(job()).step_time_s


def test_a_run_that_its_chip_cannot_run_is_counted_and_the_rest_are_scored():
    impossible, warnings = job(hardware="a100-80gb", precision="fp8", measured={"step_time_s": 9}), []
    assert validate([measured(job()), impossible], warn=warnings.append).unpriced == 1
    assert ["Run 2" in each and "fp8" in each for each in warnings] == [True]


@pytest.mark.parametrize("keys", [{"seq_len": 131072, "document_len": 2048}, {"lora": 16}])
def test_a_run_that_needs_fewer_flops_is_not_called_impossible(keys):
    run = job(**keys)
    seconds = 5 * run.model.params * run.workload.tokens / (8 * 989e12) * (1 if "lora" in keys else 2)
    check_possible([run.model_copy(update={"measured": Measured(step_time_s=seconds)})])
    whole = job(seq_len=run.workload.seq_len, measured={"step_time_s": seconds})
    with pytest.raises(InputError, match="of the peak of h100"):
        check_possible([whole])
