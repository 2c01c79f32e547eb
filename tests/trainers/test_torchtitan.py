"""What is written for torchtitan, and what is read from the files of each of its releases."""

import json

import pytest
from jobs import job
from torchtitan_jobs import HYBRIDS, STRUCTURES, random_jobs

from meshplan.catalog.models import model_named
from meshplan.errors import InputError
from meshplan.handoff.check import check_and_fix
from meshplan.handoff.export import export_files
from meshplan.handoff.launch import parse_launch, read_launch
from meshplan.handoff.meaning import differences
from meshplan.launch_files.config_format import Given
from meshplan.trainers.presets import recipe_of
from meshplan.trainers.refusal import refusal

OF_2024 = """[job]\ndump_folder = "out"\n[model]\nname = "llama3"\nflavor = "70B"\nnorm_type = "rmsnorm"
[training]\nbatch_size = 16\nseq_len = 8192\ndata_parallel_degree = -1\ntensor_parallel_degree = 8
compile = true
[experimental]\npipeline_parallel_degree = 4\npipeline_parallel_schedule = "interleaved_1f1b"
pipeline_parallel_microbatches = 8\nenable_async_tensor_parallel = true
[activation_checkpoint]\nmode = "full"
[float8]\nenable_float8_linear = true\nenable_fsdp_float8_all_gather = true\n"""
OF_JUNE_2025 = """[model]\nname = "llama3"\nflavor = "8B"\nconverters = ["float8"]
[training]\nlocal_batch_size = 2\nseq_len = 8192\ncompile = false\nenable_cpu_offload = true
[parallelism]\ntensor_parallel_degree = 2\ndisable_loss_parallel = true\ncontext_parallel_degree = 2
context_parallel_rotate_method = "alltoall"\n[activation_checkpoint]\nmode = "selective"
selective_ac_option = "4"
[float8]\nrecipe_name = "rowwise"\nenable_fsdp_float8_all_gather = true\n"""
OF_LATE_2025 = """[model]\nname = "deepseek_v3"\nflavor = "16B"\n[training]\nlocal_batch_size = 8
seq_len = 4096
[parallelism]\nexpert_parallel_degree = 8\n[activation_checkpoint]\nmode = "selective"\n"""
CURRENT = "torchrun --nproc_per_node 8 -m torchtitan.train --module llama3 --config llama3_8b"


def read(text, chips=64):
    name = "train.sh" if text.startswith("torchrun") else "train.toml"
    return parse_launch(text, name, Given(cluster={"hardware": "h100", "chips": chips}))


def facts(read_job):
    parts = read_job.workload, read_job.layout, read_job.stack, recipe_of(read_job)
    return {key: value for part in parts for key, value in part}


def test_whatever_the_rules_accept_is_exported_and_read_back():
    for planned in random_jobs(26, seed=0, names=STRUCTURES + HYBRIDS):
        files = export_files(planned).files
        compile(files["planned_model.py"], "planned_model.py", "exec")
        back = parse_launch(
            files["launch.sh"],
            "launch.sh",
            Given(),
            lambda path, files=files: (path, files[path]) if path in files else None,
        )
        assert not differences(planned, back.job)
        assert not back.unmodelled


@pytest.mark.parametrize(
    ("keys", "backend"),
    [
        ({}, "cudnn"),
        ({"hardware": "a100-80gb"}, "flash"),
        ({"attention": "flash2", "document_len": 512}, "flex"),
        ({"attention": "flash3", "document_len": 512}, "flex_flash"),
        ({"attention": "naive"}, "math"),
        ({"model": "gpt-oss-20b"}, "flex"),
    ],
)
def test_the_attention_is_the_one_that_is_priced(keys, backend):
    module = export_files(job(framework="torchtitan", **keys)).files["planned_model.py"]
    assert f'"attention": "{backend}"' in module
    assert f'"document_len": {keys.get("document_len")},' in module


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pp": 2, "cuda_graphs": "full"}, "cuda_graphs none with a pipeline"),
        ({"offload": "optimizer"}, "both optimizer and weights"),
        ({"precision": "fp8", "fp8_weights": True}, "fp8_weights off"),
        ({"seq_len": 1001}, "for loss chunked"),
        ({"year": 2025, "loss": "chunked"}, "year 2026"),
        ({"hardware": "a100-80gb", "attention": "flash3"}, "Hopper"),
        ({"model": "gemma-3-1b", "cp": 2, "cp_exchange": "ring"}, "all-gather with documents, windows"),
        ({"model": "qwen3-30b-a3b", "dispatcher": "deepep"}, "ep above 1"),
        ({"model": "qwen3-30b-a3b", "ep": 8, "dispatcher": "deepep", "compile": True}, "compile off"),
        ({"model": "qwen3-30b-a3b", "ep": 8, "capacity_factor": 1}, "hybridep for a capacity_factor"),
        ({"model": "qwen3-next-80b-a3b", "cp": 2}, "cp 1 for linear attention"),
        ({"model": "qwen3-30b-a3b", "ep": 8, "tp": 2, "routing": "balanced"}, "tp 1 for routing balanced"),
        ({"model": "olmo-2-7b", "tp": 2}, "a norm over all heads"),
    ],
)
def test_rules_of_recipes_and_blocks(keys, words):
    assert words in refusal(job(framework="torchtitan", **keys), "torchtitan")


@pytest.mark.parametrize(
    ("text", "right"),
    [
        (
            OF_2024,
            "year 2024, dp 2, tp 8, pp 4, vpp 2, micro_batch 2, global_batch 32, first_stage_less 0, "
            'precision "fp8", fp8_weights true, compile true, tp_overlap true, loss "plain"',
        ),
        (
            OF_JUNE_2025,
            'year 2025, dp 16, precision "fp8", fp8_weights false, loss_parallel false, cp_exchange "ring", '
            'recompute "full", recompute_layers 8, offload ["optimizer","weights"], cuda_graphs "none"',
        ),
        (  # without selective_ac_option, it recomputes every second one of the 27 layers
            OF_LATE_2025
            + '[compile]\nenable = true\ncomponents = ["loss"]\n[debug]\nmoe_force_load_balance = true',
            'recompute_layers 13, compile false, loss "fused", routing "balanced", attention "flash2"',
        ),
        (
            f"{CURRENT} --training.dtype bfloat16 --training.disable-cuda-graphs activation-checkpoint:full",
            'master_weights "none", gradients "bf16", gradient_traffic "fp32", optimizer_state "bf16", '
            'cuda_graphs "none", loss "chunked", recompute "full", attention "flash2"',
        ),
        (
            f"{CURRENT} --optimizer.implementation=fused_opt_states_bf16",
            'master_weights "fp32", optimizer_state "bf16", cuda_graphs "full", recompute "selective"',
        ),
    ],
)
def test_each_release_is_read_with_its_own_names_and_defaults(text, right):
    launch = read(text)
    wanted = {key: json.loads(value) for key, value in (pair.split() for pair in right.split(", "))}
    assert json.loads(json.dumps({key: facts(launch.job)[key] for key in wanted})) == wanted
    assert refusal(launch.job, "torchtitan") is None
    assert set(launch.unread) <= {"model.norm-type"}


def test_what_is_not_modelled_is_listed():
    launch = read(f"{CURRENT} --compile.enable --override.imports mine activation-checkpoint:memory-budget")
    assert set(launch.unread) == {"override.imports", "activation-checkpoint"}
    converted = read(OF_JUNE_2025.replace('["float8"]', '["float8", "mine"]'))
    assert (set(converted.unread), converted.job.workload.precision) == ({"model.converters"}, "fp8")


def test_a_configuration_of_the_users_own_leaves_the_verdict_open():
    command, cluster = CURRENT.replace("llama3_8b", "mine"), {"hardware": "h100"}
    with pytest.raises(InputError, match="--model") as error:
        parse_launch(command, "train.sh", Given(cluster=cluster))
    assert "--seq-len" in str(error.value)
    given = Given(model=model_named("llama-3-8b"), cluster=cluster, seq_len=1024, micro_batch=1)
    assert check_and_fix(parse_launch(command, "train.sh", given))[0].undecided_by == ("--config mine",)


@pytest.mark.parametrize(
    ("text", "chips", "lacking"),
    [
        (OF_2024, 64, ("parallelism.", "compile.", "local_batch", "global_batch")),
        (
            OF_LATE_2025,
            8,
            ("cuda_graphs", "sequence_parallel", "compile.enable_async", "activation-checkpoint"),
        ),
    ],
)
def test_advice_speaks_the_files_own_release(text, chips, lacking):
    check, texts = check_and_fix(read(text, chips))
    assert not [change for change in check.better.changes if any(name in change.option for name in lacking)]
    (edited,) = texts.values()
    assert not differences(check.better.job, read(edited, chips).job)


def test_the_first_version_of_the_exported_module_still_reads(tmp_path):
    shape = {"layers": 2, "hidden": 64, "ffn": 128, "heads": 4, "vocab": 100, "tied": False}
    (tmp_path / "planned_model.py").write_text(f"MODEL = {shape}\nFLOAT8 = True\n")
    command = CURRENT.replace("llama3 ", "planned_model ").replace("llama3_8b", "planned")
    (tmp_path / "launch.sh").write_text(f"{command} --training.seq_len 512 --training.local_batch_size 2")
    stored = read_launch(tmp_path / "launch.sh", Given(cluster={"hardware": "h100"})).job
    assert (stored.model.hidden, stored.workload.precision, stored.stack.attention) == (64, "fp8", "flash2")


def test_a_precision_that_the_chip_lacks_is_not_exported():
    with pytest.raises(InputError, match="mxfp8, which h100 lacks"):
        export_files(job(precision="mxfp8", framework="torchtitan", compile=True))
