"""`check` gives no verdict on a guess, asks once for all that it lacks, and names what it does not read."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from handoff.launches import GPT, LLAMA, launch

from meshplan.errors import InputError
from meshplan.handoff.check import check_and_fix, undecided_by
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given


@pytest.mark.parametrize(
    ("verdict", "deciding"),
    [
        ("fits", ["--xx-costs", "--xx-unknown 3"]),
        ("tight", ["--xx-saves", "--xx-costs", "--xx-unknown 3"]),
        ("out of memory", ["--xx-saves", "--xx-unknown 3"]),
    ],
)
def test_only_an_option_that_could_turn_the_verdict_leaves_it_open(verdict, deciding):
    read = launch(f"{GPT} --lr 1e-4 --xx-speed --xx-saves --xx-costs --xx-unknown 3", chips=8)
    kinds = {"speed_only": "xx-speed", "saves_memory": "xx-saves", "costs_memory": "xx-costs"}
    config_format = replace(read.config_format, **{kind: re.compile(key) for kind, key in kinds.items()})
    estimate = SimpleNamespace(memory=SimpleNamespace(verdict=verdict))
    assert list(undecided_by(replace(read, config_format=config_format), estimate)) == deciding


def test_the_text_leads_with_what_leaves_the_verdict_open(cli, tmp_path):
    (script := tmp_path / "train.sh").write_text(f"python pretrain_gpt.py {GPT} --xx-unknown $MORE_ARGS")
    asked = ["check", script, "--hardware", "h100", "--chips", 8]
    text = cli(*asked).out
    assert text.startswith("No verdict")
    assert text.splitlines()[1:3] == ["  --xx-unknown", "  $MORE_ARGS"]
    assert not re.search("Fits|Out of memory|tight fit|layout fits", text)
    assert cli(*asked, "--set", "MORE_ARGS=", "--json").json["undecided_by"] == ["--xx-unknown"]


def test_a_configuration_that_the_script_edits_leaves_the_verdict_open():
    script = "sed -i s/2/3/ ds.json; deepspeed a.py --deepspeed ds.json --per_device_train_batch_size 1"
    read = launch(script, files={"ds.json": '{"zero_optimization": {"stage": 2}}'}, chips=8, **LLAMA)
    assert read.unseen == ("its own edits to ds.json",)


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        (
            "a.json",
            '{"zero_optimization": {"stage": 3}}',
            "--hardware --chips --micro-batch --seq-len --model",
        ),
        (
            "a.sh",
            f"python a.py {GPT} --num-layers $L --tensor-model-parallel-size 16 --context-parallel-size $C",
            "--hardware L=VALUE C=VALUE --chips",
        ),
        (
            "a.sh",
            f"S=$1; [ $S = a ] && L=8; torchrun --nproc_per_node 8 a.py {GPT} --num-layers $L --cp $2",
            "--hardware 1=VALUE 2=VALUE",
        ),
    ],
)
def test_all_that_is_missing_is_asked_for_at_once(name, text, flags):
    with pytest.raises(InputError) as error:
        parse_launch(text, name, Given())
    request = str(error.value).partition("(1)")[0]
    assert f"{len(flags.split())} inputs are missing" in request
    assert all(flag in request for flag in flags.split())


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.yml", '{"pipe_parallel_size": 1, "zero_optimization": {"stage": 1}}', "GPT-NeoX"),
        ("a.yaml", "parallelism: {dp: 2, tp: 1}\ntokens: {sequence_length: 8}\ntraining: {}", "nanotron"),
        ("a.yaml", "device_train_microbatch_size: 8", "llm-foundry"),
        ("a.yaml", "modules: {pre_trainer: {framework: megatron}}", "Primus"),
        ("a.yaml", "MODEL_ARGS:\n  --num-layers: 2", "ModelZoo"),
        ("a.yaml", "actor_rollout_ref: {model: {path: x}}", "verl"),
        ("a.yaml", "trainer: {devices: 8}\nmodel: {tensor_model_parallel_size: 2}", "NeMo"),
        ("a.yaml", "apiVersion: v1\nkind: Job", "Kubernetes"),
        ("a.toml", "[tool.ruff]\nline-length = 9", "Python project"),
        ("a.toml", "[server]\nport = 1", "in this TOML file"),
        ("a.py", "x = 1", "is Python code"),
        ("recipe", "import nemo_run as run\nrecipe = run.Partial(", "is Python code"),
        ("a.sh", "python3 -m verl.trainer.main_ppo data.train_batch_size=8", "starts verl"),
        ("a.sh", "python ./deepy.py train.py configs/20B.yml", "starts GPT-NeoX"),
        ("a.sh", "torchrun megatron_gpt_pretraining.py model.micro_batch_size=1", "starts NeMo"),
        ("a.sh", "torchrun run_train.py --config-file named.yaml", "nanotron"),
    ],
)
def test_what_is_not_read_is_named_with_a_way_forward(name, text, kind):
    files = {"named.yaml": "parallelism: {dp: 2}\ntokens: {sequence_length: 8}"}
    with pytest.raises(InputError, match=kind) as error:
        launch(text, name, files, chips=8, **LLAMA)
    assert re.search("meshplan estimate|check that|Give the|does not price", str(error.value))


def test_a_name_that_only_mentions_another_trainer_is_no_sign_of_it():
    script = f"conda activate nemo\nsrun --job-name composer python a.py {GPT} --wandb-project nemo"
    assert launch(script, chips=8).job.model.layers == 24


def test_megatron_deepspeed_is_not_judged_by_the_rules_of_plain_deepspeed():
    script = f"deepspeed --num_gpus 8 pretrain_gpt.py {GPT} --pipeline-model-parallel-size 2 --deepspeed"
    files = {"ds.json": '{"zero_optimization": {"stage": 1}, "fp16": {"enabled": true}}'}
    check = check_and_fix(launch(f"{script} --zero-stage 1 --deepspeed_config ds.json", files=files))[0]
    assert (check.job.stack.framework, check.job.layout.pp) == ("deepspeed", 2)
    assert check.refusal is check.estimate.refusal is None
