"""Reading MaxText's files. The meaning of each option is that of its release 0.2.5."""

from pathlib import Path

import pytest

from meshplan.errors import InputError
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given
from meshplan.trainers.maxtext.formats import settings_for
from meshplan.trainers.presets import recipe_of

TRAIN = "python3 -m maxtext.trainers.pre_train.train base.yml per_device_batch_size=2"
XPK = (Path(__file__).parent / "maxtext_xpk.sh").read_text()


def launch(text, files=None, **cluster):
    def open_file(path):
        name = path.rpartition("/")[2]
        return (name, files[name]) if name in (files or {}) else None

    return parse_launch(
        text, "run.sh", Given(cluster=cluster or {"hardware": "tpu-v5p", "chips": 64}), open_file
    )


def read(arguments, model="llama2-70b"):
    return launch(f"{TRAIN} model_name={model} {arguments}")


@pytest.mark.parametrize(
    ("arguments", "recompute", "modules", "offload"),
    [
        ("", "full", None, ()),
        ("remat_policy=none", "full", None, ()),
        ("remat_policy=minimal_flash", "none", None, ()),
        ("remat_policy=minimal", "selective", ("attention", "norms", "activation"), ()),
        ("remat_policy=save_dot_except_mlpwi", "selective", ("attention", "norms", "mlp"), ()),
        ("remat_policy=save_qkv_proj", "selective", ("attention", "norms", "mlp"), ()),
        ("remat_policy=qkv_proj_offloaded", "selective", ("attention", "norms", "mlp"), ("activations",)),
        (
            "remat_policy=minimal_offloaded",
            "selective",
            ("attention", "norms", "activation"),
            ("activations",),
        ),
        ("remat_policy=custom decoder_layer_input=offload mlpwo=offload", "full", None, ("activations",)),
        ("remat_policy=custom context=device qkv_proj=device", "selective", ("norms", "mlp"), ()),
        ("decoder_layer_input=offload query_proj=device", "full", None, ()),  # idle without the custom policy
        ("optimizer_memory_host_offload=True", "full", None, ("optimizer",)),
    ],
)
def test_each_policy_is_read_as_what_it_runs_again(arguments, recompute, modules, offload):
    found = read(arguments)
    recipe = recipe_of(found.job)
    assert (found.job.layout.recompute, recipe.recompute_modules, recipe.offload) == (
        recompute,
        modules,
        offload,
    )
    assert found.unmodelled == ()


@pytest.mark.parametrize(
    ("policy", "modules"), [("save_out_proj", None), ("save_dot_with_context_except_mlp", ("norms", "mlp"))]
)
def test_a_policy_that_keeps_much_more_than_is_priced_counts_as_not_modelled(policy, modules):
    found = read(f"remat_policy={policy}")
    assert (found.job.recipe.recompute_modules, found.unmodelled) == (modules, (f"remat_policy {policy}",))


def test_tensors_that_the_price_leaves_out_are_named():
    (note,) = read("remat_policy=custom decoder_layer_input=offload key_proj=device value_proj=device").notes
    assert "key_proj, value_proj" in note


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ("weight_dtype=bfloat16", {"master_weights": "none", "optimizer_state": "bf16", "gradients": "bf16"}),
        ("opt_type=adam_pax num_vocab_tiling=4", {"optimizer": "adamw", "loss": "chunked"}),
        ("sparse_matmul=False megablox=False capacity_factor=1.25", {"capacity_factor": 1.25}),
        ("sparse_matmul=False", {"capacity_factor": 4}),  # all 8 experts, where a token asks for 2
        ("capacity_factor=1.25", {"capacity_factor": None}),  # the sparse path drops nothing
        (
            "use_random_routing=true use_ring_of_experts=true",
            {"routing": "balanced", "dispatcher": "allgather"},
        ),
        ("remat_policy=save_dot_except_mlp", {"recompute_modules": ("attention", "norms", "moe")}),
    ],
)
def test_switches_are_read(arguments, keys):
    found = read(arguments, "mixtral-8x7b")
    assert {key: getattr(recipe_of(found.job), key) for key in keys} == keys
    assert found.unmodelled == ()


def test_what_is_not_priced_is_listed_and_the_rest_is_not():
    found = read("mu_dtype=bfloat16 scan_layers=false quantization=int8 megablox=true steps=9 moba=False")
    assert found.unmodelled == ("mu_dtype bfloat16", "scan_layers false", "quantization int8")
    assert recipe_of(found.job).optimizer_state == "fp32"


def test_a_command_inside_xpk_is_read():
    found = launch(XPK, hardware="tpu-v7")
    job = found.job
    assert (job.model.name, job.cluster.chips, job.cluster.slices) == ("llama-3.1-70b", 128, 2)
    assert (job.workload.global_batch, job.workload.seq_len, job.layout.shard) == (512, 8192, 64)
    assert (job.recipe.recompute_modules, job.recipe.offload) == (("norms", "mlp"), ("activations",))
    assert found.unmodelled == ("sa_q_layout SEQ_MINOR",)


@pytest.mark.parametrize(
    ("front", "hardware", "chips", "slices"),
    [
        ("python3 xpk/xpk.py workload create --tpu-type=v6e-256 --num-slices=2 --command", "tpu-v6e", 512, 2),
        ("xpk workload create --device-type v5p-256 --num-slices 4 --command", "tpu-v5p", 512, 4),  # in cores
        ("python3 multihost_job.py --TPU_TYPE=v5litepod-16 --NUM_SLICES=1 --COMMAND", "tpu-v5e", 16, None),
        ("xpk workload create --device-type h100-80gb-8 --num-nodes 4 --command", "h100", 32, 4),
    ],
)
def test_the_machines_that_a_launcher_asks_for(front, hardware, chips, slices):
    cluster = launch(f'{front} "{TRAIN} model_name=llama2-7b"', hardware=hardware).job.cluster
    assert (cluster.chips, cluster.slices) == (chips, slices)


def test_slices_follow_from_the_chips_and_a_full_mesh_of_one_slice():
    job = read("ici_fsdp_parallelism=16").job
    assert (job.cluster.slices, job.layout.dp, job.layout.shard) == (4, 64, 16)


def test_base_configs_and_variables_are_followed():
    files = {
        "a.yml": "base_config: b.yml\nmax_target_length: 512",
        "b.yml": "max_target_length: 9\ndtype: float32",
    }
    job = launch("export M_PER_DEVICE_BATCH_SIZE=3\npython -m MaxText.train a.yml", files).job
    assert (job.workload.seq_len, job.workload.precision, job.layout.micro_batch) == (512, "fp32", 3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{TRAIN} remat_policy=minimall", "minimal"),
        (f"{TRAIN} remat_policy=custom context=host", "context cannot be"),
        (f"{TRAIN} use_dpo=true", "DPO"),
        ("python3 -m benchmarks.benchmark_runner xpk --model_name=llama3_1_70b_8192", "benchmark runner"),
    ],
)
def test_what_cannot_be_read_is_named(text, words):
    with pytest.raises(InputError, match=words):
        launch(text)


def test_advice_leaves_alone_a_spelling_that_is_priced_alike():
    found = read("remat_policy=save_qkv_proj num_vocab_tiling=4")
    assert list(found.options.changes_to(settings_for(found.job, found.options))) == []
