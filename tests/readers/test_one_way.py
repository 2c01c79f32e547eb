"""Files, flags, Python and HTTP all reach a job by one way."""

import json

import pytest
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import meshplan
from meshplan.cli.wording import flag_of
from meshplan.errors import InputError
from meshplan.web.app import create_app

HYBRID = {
    "model": "llama-3-70b",
    "cluster": {"hardware": "h100", "chips": 64},
    "workload": {"seq_len": 4096, "global_batch": 512},
    "layout": {"shard": 8, "zero": 3, "recompute": "full"},
    "stack": {"framework": "torchtitan"},
}
BARE = HYBRID | {"layout": {"recompute": "full"}, "stack": {}}
NEEDED = {
    "cluster.hardware": ["h100", "a100-80gb", "v100-32gb", "tpu-v5p"],
    "cluster.chips": [8, 16],
    "workload.seq_len": [2048, 4096],
    "workload.global_batch": [32, 64],
}
OPTIONAL = {
    "workload.precision": ["bf16", "fp32"],
    "layout.tp": [1, 2],
    "layout.pp": [1, 2],
    "layout.shard": [2, 4],
    "layout.zero": [1, 3],
    "layout.recompute": ["none", "full"],
    "stack.framework": ["megatron", "torchtitan"],
    "recipe.optimizer_state": ["fp32", "bf16"],
    "recipe.loss": ["plain", "fused"],
}


def values_of(table):
    return {key: st.sampled_from(values) for key, values in table.items()}


def nested(keys):
    parts = {}
    for name, value in keys.items():
        part, key = name.split(".")
        parts.setdefault(part, {})[key] = value
    return parts


def as_flags(keys):
    return [word for name, value in keys.items() for word in (flag_of(name), value)]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "job.json").write_text(json.dumps(data))
        return tmp_path / "job.json"

    return save


@pytest.fixture(scope="module")
def post():
    """To the HTTP API of an app in this process. None is a refusal."""
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:

        def send(route, body):
            response = client.post(f"/api/v1/{route}", json=body)
            return None if response.status_code == 400 else response.json()

        yield send


def answer(action):
    try:
        return action().to_dict()
    except InputError:
        return None


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    in_file=st.fixed_dictionaries(values_of(NEEDED), optional=values_of(OPTIONAL)),
    by_flag=st.fixed_dictionaries({}, optional=values_of(NEEDED | OPTIONAL)),
)
def test_every_way_gives_the_job_that_one_file_would(cli, saved, post, in_file, by_flag):
    model, whole = {"model": "llama-3-8b"}, in_file | by_flag

    def printed(*arguments):
        done = cli("estimate", *arguments, "--json")
        return None if done.status == 2 else done.json

    expected = printed(saved(model | nested(whole)))
    assert printed(saved(model | nested(in_file)), *as_flags(by_flag)) == expected
    assert printed("llama-3-8b", *as_flags(whole)) == expected
    assert answer(lambda: meshplan.estimate(model | nested(in_file), **nested(by_flag))) == expected
    assert post("estimate", model | nested(whole)) == expected


@pytest.mark.parametrize("hardware", ["NVIDIA H100 80GB HBM3", "tpu-v5e"])
def test_every_way_gives_the_same_plan_and_its_job_is_priced_alike(cli, post, hardware):
    keys = {"cluster.hardware": hardware, "cluster.chips": 4, "workload.seq_len": 1024}
    keys |= {"workload.global_batch": 8, "layout.pp": 1}
    winner = cli("plan", "llama-3.2-1b", *as_flags(keys), "--json").json["plans"][0]
    ranking = meshplan.plan(
        "llama-3.2-1b", hardware=hardware, chips=4, seq_len=1024, batch=8, layout={"pp": 1}
    )
    assert ranking.to_dict()["plans"][0] == winner
    assert post("plan", {"model": "llama-3.2-1b"} | nested(keys))["plans"][0] == winner
    assert post("estimate", winner["job"])["step_time_s"] == pytest.approx(winner["estimate"]["step_time_s"])


def test_a_flag_changes_its_own_key_only(saved):
    assert meshplan.load_job(saved(HYBRID), cluster={"chips": 64}) == meshplan.load_job(HYBRID)
    layout = meshplan.load_job(HYBRID, cluster={"chips": 128}).layout
    assert (layout.dp, layout.shard) == (128, 8)


def test_defaults_follow_the_flags():
    assert meshplan.load_job(BARE, stack={"framework": "torchtitan"}).layout.zero == 3
    assert meshplan.load_job(BARE, cluster={"hardware": "tpu-v5p"}).stack.framework == "maxtext"
    assert meshplan.load_job(BARE, cluster={"hardware": "v100-32gb"}).workload.precision == "fp16"
    ranking = meshplan.plan("gpt2", hardware="v100-32gb", chips=1, seq_len=1024, batch=1, top=1)
    assert ranking.plans[0].job.workload.precision == "fp16"


def test_an_export_gets_its_trainers_defaults_in_python_as_in_the_command(cli, saved, tmp_path):
    cli("export", saved(BARE), "--to", "torchtitan", "-o", tmp_path / "run")
    assert meshplan.export_job(BARE, to="torchtitan")["launch.sh"] == (tmp_path / "run/launch.sh").read_text()


def test_keys_within_keys_are_merged_too():
    stated = BARE | {"recipe": {"lora": 16}, "cluster": HYBRID["cluster"] | {"overrides": {"tdp_w": 500}}}
    job = meshplan.load_job(stated, recipe={"lora": {"base": "4bit"}}, cluster={"overrides": {"cores": 100}})
    assert (job.recipe.lora.rank, job.recipe.lora.base) == (16, "4bit")
    assert job.cluster.overrides == {"tdp_w": 500, "cores": 100}


def test_a_conflict_is_named(cli, saved):
    done = cli("estimate", saved(HYBRID), "--chips", 4, "--seq-len", 2048)
    assert done.status == 2
    assert "job.json: --chips conflicts with the job's layout.shard." in done.err


def test_in_a_job_that_was_written_out_what_only_followed_follows_again(cli, saved):
    done = cli("estimate", saved(meshplan.load_job(BARE).to_dict()), "--tp", 4)
    assert "dp16 tp4" in done.out
    assert "layout.dp is now 16, layout.shard is now 16 and layout.sp is now true" in done.err
    assert meshplan.load_job(meshplan.load_job(HYBRID), layout={"tp": 4}).layout.shard == 8


def test_flags_complete_a_file_and_all_that_is_missing_is_named(cli, saved):
    path = saved({"model": "gpt2", "workload": {"seq_len": 1024}})
    assert (
        "cluster.hardware, cluster.chips and workload.global_batch are missing" in cli("estimate", path).err
    )
    done = cli("estimate", path, "--hardware", "h100", "--chips", 8, "--batch-tokens", "64Ki")
    assert "64 × 1,024 tokens" in done.out


def test_each_front_end_words_an_error_in_its_own_terms(cli, saved):
    assert "job.json: --tp is 3," in cli("estimate", saved(BARE), "--tp", 3).err
    assert "job.json: layout.tp is 3," in cli("estimate", saved(BARE | {"layout": {"tp": 3}})).err
    with pytest.raises(InputError) as error:
        meshplan.load_job(saved(BARE), layout={"tp": 3})
    assert error.value.field == "layout.tp"
    with pytest.raises(InputError, match=r"^chips is 0") as error:
        meshplan.plan("gpt2", hardware="h100", chips=0, seq_len=1024, batch=8)
    assert error.value.field == "cluster.chips"
