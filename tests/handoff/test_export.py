import ast
import json
import subprocess
from functools import cache
from itertools import pairwise

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import job as job_of
from jobs import sample_jobs
from launching import run_launch

from meshplan.catalog.models import model_named, model_names
from meshplan.errors import InputError
from meshplan.handoff.export import export_files, unexportable, write_export
from meshplan.handoff.launch import parse_launch, read_launch
from meshplan.launch_files.config_format import Given
from meshplan.readers.jobs import job_from
from meshplan.search.request import PlanRequest
from meshplan.trainers.registry import EXPORT_TARGETS

SEARCHES = [("llama-3-8b", 48, 6144, 96), ("qwen3-30b-a3b", 32, 4096, 64), ("deepseek-v3", 64, 4096, 128)]


def job(model="llama-3-8b", hardware="h100", chips=16, framework="megatron", workload=(), stack=(), **layout):
    return job_from(
        {
            "model": model,
            "cluster": {"hardware": hardware, "chips": chips},
            "workload": {"seq_len": 8192, "global_batch": 128, **dict(workload)},
            "layout": layout,
            "stack": {"framework": framework, **dict(stack)},
        }
    )


@cache
def legal_jobs(trainer):
    cluster = {"hardware": "tpu-v5p", "slices": 2} if trainer == "maxtext" else {"hardware": "h100"}
    requests = [
        PlanRequest.parse(
            {
                "model": model_named(name),
                "cluster": cluster | {"chips": chips},
                "workload": {"seq_len": seq_len, "global_batch": batch},
                "trainers": [trainer],
            }
        )
        for name, chips, seq_len, batch in SEARCHES
    ]
    return [each for request in requests for each in sample_jobs(request, 40, seed=1)]


def read(files, text=None, **given_values):
    def open_file(path):
        name = path.rpartition("/")[2]
        return (name, files[name]) if name in files else None

    return parse_launch(text or files["launch.sh"], "launch.sh", Given(**given_values), open_file)


def arguments(exported, tmp_path, **environment):
    write_export(export_files(exported), tmp_path, force=True)
    return run_launch(tmp_path / "launch.sh", **environment).arguments


@pytest.mark.parametrize("trainer", EXPORT_TARGETS)
@settings(max_examples=30)
@given(data=st.data())
def test_export_then_check_returns_the_same_job(trainer, data):
    original = data.draw(st.sampled_from(legal_jobs(trainer)))
    files = export_files(original).files
    launch = read(files)
    assert launch.job.to_dict() == original.to_dict()
    assert launch.unmodelled == launch.notes == ()
    # The comment holds no setting: without it, the options alone give the same run.
    bare = "\n".join(line for line in files["launch.sh"].split("\n") if not line.startswith("#"))
    alone = read(files, bare, cluster={"hardware": original.cluster.hardware}).job
    for key in ("dp", "tp", "cp", "pp", "ep", "etp", "vpp", "micro_batch", "recompute", "schedule"):
        assert getattr(alone.layout, key) == getattr(original.layout, key)
    assert (alone.workload, alone.model.params) == (original.workload, original.model.params)


@pytest.mark.parametrize("trainer", ["megatron", "torchtitan", "maxtext"])
def test_every_preset_is_carried_to_the_last_parameter_or_refused(trainer):
    carried = 0
    for model in map(model_named, model_names()):
        hardware = "tpu-v5p" if trainer == "maxtext" else "h100"
        original = job(model.name, hardware, 1, trainer, {"seq_len": 1024})
        if unexportable(model, trainer, 1024):
            with pytest.raises(InputError, match="cannot build this model's"):
                export_files(original)
        else:
            assert read(export_files(original).files).job.model == model
            carried += 1
    assert carried >= 30


def test_megatron_gets_every_degree_and_an_uneven_split(tmp_path):
    layout = {"tp": 2, "cp": 2, "pp": 4, "vpp": 2, "ep": 8, "first_stage_less": 1, "last_stage_less": 2}
    words = arguments(job("deepseek-v3", chips=64, recompute="selective", **layout), tmp_path)
    following = dict(pairwise(words))
    assert following["--nnodes"] == following["--nproc_per_node"] == "8"
    assert following["--tensor-model-parallel-size"] == following["--context-parallel-size"] == "2"
    assert following["--expert-model-parallel-size"] == "8"
    assert following["--expert-tensor-parallel-size"] == "1"
    assert following["--pipeline-model-parallel-layout"] == "Et*7|(t*8|)*6t*6mL"  # 7 + 6 × 8 + 6 = 61
    assert following["--moe-layer-freq"] == "[0]*3+[1]*58"
    assert "layernorm moe_act mla_up_proj" in " ".join(words)


def test_torchtitan_gives_a_pipeline_the_whole_local_batch(tmp_path):
    words = arguments(job(framework="torchtitan", pp=2, vpp=4, micro_batch=2, recompute="full"), tmp_path)
    following = dict(pairwise(words))
    assert following["--training.local_batch_size"] == "16"  # 128 sequences over dp 8
    at = words.index("--parallelism.module_fqns_per_model_part")  # no one size makes 8 chunks of 34 slots
    assert [chunk.count("layers.") for chunk in words[at + 1 : at + 9]] == [4, 5, 4, 4, 4, 4, 4, 3]
    assert words[-1] == "activation-checkpoint:full"
    ast.parse((tmp_path / "planned_model.py").read_text())


def test_deepspeed_batch_arithmetic():
    config = json.loads(
        export_files(job(framework="deepspeed", zero=2, micro_batch=2)).files["ds_config.json"]
    )
    assert (config["train_batch_size"], config["gradient_accumulation_steps"]) == (128, 4)
    assert config["zero_optimization"]["stage"] == 2


def test_maxtext_counts_devices_and_keeps_sharding_inside_slices():
    whole = job(hardware="tpu-v7", chips=64, framework="maxtext", tp=2, shard=16, micro_batch=2).to_dict()
    sliced = job_from(whole | {"cluster": whole["cluster"] | {"slices": 2}})
    config = yaml.safe_load(export_files(sliced).files["maxtext.yml"])
    assert (config["dcn_data_parallelism"], config["ici_fsdp_parallelism"]) == (2, 32)
    assert config["per_device_batch_size"] * 128 * config["gradient_accumulation_steps"] == 128


@pytest.mark.parametrize(
    ("refused", "to", "words"),
    [
        (job(pp=2, schedule="zbv"), None, ["1f1b or interleaved", "layout.schedule interleaved"]),
        (job(tp=2), "deepspeed", ["needs tp 1", "layout.dp 16, layout.tp 1"]),
        (job(), "torchtitan", ["zero 2 or 3", "layout.zero 2"]),
        (job(pp=2), "accelerate", ["needs pp 1", "layout.pp 1"]),
        (job(workload={"precision": "fp16"}, zero=3), "torchtitan", ["not fp16", "workload.precision bf16"]),
        (job(stack={"compile": True}), None, ["cannot be set to stack.compile true", "stack.compile false"]),
        (job(stack={"bf16_gradients": True}, zero=3), "torchtitan", ["needs gradients fp32"]),
        (job(hardware="tpu-v5p"), "megatron", ["does not run on TPUs", "maxtext"]),
        (job("bloom-176b"), None, ["embedding_norm", "deepspeed or accelerate"]),
        (job(framework="nanotron"), None, ["has no export", "--to"]),
    ],
)
def test_what_a_trainer_cannot_express_is_refused_with_the_nearest(refused, to, words):
    with pytest.raises(InputError) as error:
        export_files(refused, to)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize("trainer", EXPORT_TARGETS)
def test_users_text_stays_text(trainer, tmp_path):
    label = "a'\"; touch made; $(touch made) `touch made`\ntouch made # {x}: é\u2028"
    original = job(hardware="tpu-v5p" if trainer == "maxtext" else "h100", zero=3, framework="other")
    original = original.model_copy(
        update={"id": label, "model": original.model.model_copy(update={"name": label})}
    )
    folder = tmp_path / "with space and $sign"
    write_export(export_files(original, trainer, slurm=True), folder, force=False)
    words = run_launch(folder / "launch.sh", DATA_PATH="my data", TOKENIZER="t").arguments
    assert not list(tmp_path.rglob("made"))
    assert not any("touch" in word for word in words)
    assert subprocess.run(["bash", "-n", folder / "slurm.sbatch"]).returncode == 0
    for name in ("launch.sh", "slurm.sbatch"):
        again = read_launch(folder / name, Given()).job
        assert (again.id, again.model.name, again.cluster.chips) == (label, label, 16)


def test_an_edited_option_wins_over_the_comment():
    files = export_files(job(sp=True)).files  # sp means nothing at tp 1, so only the comment has it
    edited = files["launch.sh"].replace("--tensor-model-parallel-size 1", "--tensor-model-parallel-size 2")
    layout = read(files, edited.replace("--num-layers 32", "--num-layers 40")).job
    assert (layout.layout.tp, layout.layout.sp, layout.model.layers) == (2, False, 40)


def test_the_command_uses_the_targets_defaults_and_never_overwrites(cli, tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "model: qwen3-8b\ncluster: {hardware: h100, chips: 8}\nworkload: {seq_len: 4096, global_batch: 8}"
    )
    command = ("export", path, "--to", "torchtitan", "-o", tmp_path / "out", "--json")
    written = cli(*command).json
    assert [name.rpartition("/")[2] for name in written["files"]] == ["launch.sh", "planned_model.py"]
    assert written["version"] == "0.3.0"
    assert read_launch(tmp_path / "out" / "launch.sh", Given()).job.layout.zero == 3
    again = cli(*command)
    assert again.status == 2
    assert "--force" in again.err
    assert cli(*command, "--force").status == 0


@pytest.mark.parametrize(
    ("hardware", "chips", "ep", "dispatcher", "expected"),
    [
        ("gb200", 4, 4, "hybridep", []),  # one node
        ("gb200", 64, 4, "hybridep", ["in one rack"]),
        ("gb200", 64, 16, "hybridep", ["in one rack", "HybridEP uses NVLink between nodes"]),
        ("gb300", 128, 16, "alltoall", ["rack by rack"]),
        ("h100", 64, 16, "hybridep", []),
    ],
)
def test_an_export_says_what_its_estimate_assumes_about_racks(hardware, chips, ep, dispatcher, expected):
    planned = job_of("qwen3-30b-a3b", hardware, chips, batch=128, ep=ep, dispatcher=dispatcher)
    lines = export_files(planned).files["launch.sh"].splitlines()
    assumptions = [line for line in lines if "assumes" in line]
    assert len(assumptions) == len(expected)
    assert all(words in line for words, line in zip(expected, assumptions, strict=True))
