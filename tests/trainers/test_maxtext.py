"""MaxText's exports and rules. Option names and values are those of its release 0.2.5."""

import random
from contextlib import suppress

import pytest
import yaml
from jobs import job

from meshplan.catalog.hardware import hardware_named
from meshplan.catalog.models import model_named, model_names
from meshplan.catalog.tpu_slices import lies_on_torus, no_such_slice, slice_shape
from meshplan.errors import InputError
from meshplan.handoff.export import export_files, unexportable
from meshplan.spec.cluster import Cluster
from meshplan.trainers.refusal import refusal

EXPERTS = {"model": "mixtral-8x7b", "ep": 4}


def tpu_job(model="llama-3-8b", hardware="tpu-v5p", chips=64, seq_len=8192, batch=128, **keys):
    return job(model, hardware, chips, seq_len, batch, framework="maxtext", **keys)


def config_of(**keys):
    return yaml.safe_load(export_files(tpu_job(**keys)).files["maxtext.yml"])


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"recompute": "none"}, {"remat_policy": "minimal_with_context"}),
        ({"recompute": "selective"}, {"remat_policy": "minimal"}),
        ({"recompute_modules": "norms,mlp"}, {"context": "device", "query_proj": "device", "out_proj": None}),
        ({"recompute_modules": "attention,norms,mlp"}, {"remat_policy": "save_dot_except_mlp"}),
        (
            {"recompute": "full", "offload": "activations"},
            {"remat_policy": "custom", "decoder_layer_input": "offload", "query_proj": None},
        ),
        (
            {"recompute_modules": "attention,norms,mlp", "offload": "activations,optimizer"},
            {"query_proj": "offload", "context": None, "optimizer_memory_host_offload": True},
        ),
        (EXPERTS | {"recompute": "selective"}, {"remat_policy": "custom", "moe_mlpwi_1": "device"}),
        (
            {"model": "deepseek-v2-lite", "recompute_modules": "norms,mla_up,mlp,moe"},
            {"kv_wa_proj": "device", "context": "device", "query_proj": None},
        ),
        ({"loss": "chunked"}, {"num_vocab_tiling": 8}),
        ({"optimizer": "muon", "optimizer_state": "bf16"}, {"opt_type": "muon", "mu_dtype": "bfloat16"}),
        (
            {"master_weights": "none", "optimizer_state": "bf16", "gradients": "bf16"},
            {"weight_dtype": "bfloat16", "grad_dtype": "bfloat16"},
        ),
        (EXPERTS | {"capacity_factor": 1.25}, {"sparse_matmul": False, "capacity_factor": 1.25}),
        (EXPERTS, {"load_balance_loss_weight": 0.01, "use_random_routing": False}),
        (EXPERTS | {"routing": "balanced"}, {"use_random_routing": True}),
        (EXPERTS | {"dispatcher": "allgather"}, {"use_ring_of_experts": True}),
        ({"cp": 4, "cp_exchange": "ring"}, {"context_parallel_strategy": "ring", "use_tokamax_splash": True}),
        (
            {"cp": 4, "cp_exchange": "all-to-all"},
            {"context_parallel_strategy": "ulysses", "context_parallel_load_balance": False},
        ),
        ({"model": "deepseek-v3.2"}, {"use_indexer": True, "use_tokamax_splash": True}),
        ({"offload": "weights"}, {"parameter_memory_host_offload": True, "param_scan_axis": 0}),
        ({"cp_exchange": "ring"}, {"context_parallel_strategy": "all_gather"}),
        ({"document_len": 1024}, {"packing": True}),
        ({"hardware": "h100", "document_len": 1024}, {"packing": True, "max_segments_per_seq": 32}),
        ({"hardware": "h100"}, {"packing": False, "sa_block_q": None}),
        (
            {"pp": 4, "vpp": 2, "schedule": "interleaved", "reduce_each_microbatch": False},
            {
                "num_layers_per_pipeline_stage": 4,
                "num_pipeline_microbatches": 8,
                "pipeline_fsdp_ag_once": True,
            },
        ),
        ({"hardware": "tpu-v6e"}, {"sa_block_q": 2048, "allow_split_physical_axes": None}),
        ({"hardware": "tpu-v6e", "seq_len": 3072}, {"sa_block_q": 1024}),
        ({"hardware": "tpu-v6e", "chips": 16, "tp": 2}, {"allow_split_physical_axes": True}),
        (
            {"hardware": "tpu-v6e", "chips": 512, "batch": 512, "shard": 256},
            {"ici_fsdp_parallelism": 256, "dcn_data_parallelism": 2},
        ),
    ],
)
def test_each_key_is_written_as_maxtext_spells_it(keys, options):
    config = config_of(**keys)
    assert {key: config.get(key) for key in options} == options


def test_only_v5e_fuses_gathers_into_matmuls():
    """libtpu refuses that flag on the others."""
    for hardware in ("tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-v7"):
        script = export_files(tpu_job(hardware=hardware, micro_batch=2)).files["launch.sh"]
        assert "export LIBTPU_INIT_ARGS=" in script
        assert ("fuse_all_gather=true" in script) == (hardware == "tpu-v5e")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"recompute_modules": "attention"}, "norms and activation"),
        ({"recompute_layers": 4}, "one policy"),
        ({"optimizer_state": "bf16"}, "second moment"),
        ({"model": "qwen2.5-7b", "optimizer": "muon"}, "qwen2 block"),
        ({"loss": "fused"}, "plain or chunked"),
        ({"seq_len": 1000}, "multiple of 128"),
        ({"model": "gemma-2-9b", "cp": 2, "cp_exchange": "ring"}, "window attention"),
        ({"cp": 16, "cp_exchange": "all-to-all"}, "8 key-value heads"),
        ({"model": "mixtral-8x7b", "routing": "balanced"}, "ep above 1"),
        ({"model": "gpt-oss-20b", "capacity_factor": 1.25}, "gpt_oss"),
        ({"model": "gemma-3-12b", "pp": 2, "schedule": "gpipe"}, "layers differ"),
    ],
)
def test_what_maxtext_lacks_is_refused_with_the_reason(keys, words):
    assert words in refusal(tpu_job(**keys), "maxtext")


def random_keys(draw):
    model = draw(["llama-3-8b", "gemma-2-9b", "mixtral-8x7b", "deepseek-v2-lite", "llama-4-scout"])
    tp, pp, moe = draw([1, 1, 2]), draw([1, 1, 2]), model_named(model).moe
    narrow = {"master_weights": "none", "optimizer_state": "bf16", "gradients": "bf16"}
    modules = ["norms"] + [
        name for name in ("attention", "activation", "mlp", "moe", "mla_up") if draw([0, 1])
    ]
    keys = {
        "model": model,
        "hardware": draw(["tpu-v5p", "tpu-v6e", "tpu-v7", "h100"]),
        "seq_len": draw([1536, 8192]),
        "batch": 256,
        "tp": tp,
        "cp": draw([1, 2]),
        "micro_batch": 2,
        "loss": draw(["plain", "chunked"]),
        "cp_exchange": draw(["all-gather", "all-gather", "ring", "all-to-all"]),
        "offload": [name for name in ("optimizer", "weights", "activations") if draw([0, 1])],
        "optimizer": draw(["adamw", "adamw", "muon", "sgd"]),
        **draw([{}, narrow, {"gradients": "bf16"}, {"document_len": 512}, {"zero": 0}, {"shard": 4}]),
        **draw([{"recompute": "none"}, {"recompute": "full"}, *[{"recompute_modules": modules}] * 3]),
    }
    if pp > 1:
        keys |= {"pp": pp, "reduce_each_microbatch": draw([True, False])}
        keys |= draw([{"schedule": "gpipe"}, {"schedule": "interleaved", "vpp": draw([1, 2])}])
    if moe:
        keys |= {"ep": draw([1, 4]), "etp": tp, "dispatcher": draw(["alltoall", "allgather"])}
        keys |= draw([{}, {"routing": "balanced"}, {"capacity_factor": 2}])
    return keys


def test_whatever_the_rules_accept_is_exported_and_read_back():
    draw, exported = random.Random(0).choice, 0
    for _ in range(250):
        candidate = None
        with suppress(InputError):
            candidate = tpu_job(**random_keys(draw))
        if candidate and not refusal(candidate, "maxtext"):
            export_files(candidate)  # raises if any key reads back otherwise
            exported += 1
    assert exported >= 40


def test_three_quarters_of_the_presets_can_be_built():
    built = [name for name in model_names() if not unexportable(model_named(name), "maxtext", 4096)]
    assert len(built) >= 0.75 * len(model_names())
    assert "minimax-m2.5" not in built  # MaxText fails on its multi-token prediction
    assert "gpt-neox-20b" not in built  # the gpt3 block has its biases, but no rotary embedding


@pytest.mark.parametrize(
    ("hardware", "chips", "shape"),
    [
        ("tpu-v5p", 32, (2, 4, 4)),
        ("tpu-v5p", 384, (4, 8, 12)),
        ("tpu-v5p", 8960, (16, 20, 28)),
        ("tpu-v6e", 128, (8, 16)),
        ("tpu-v6e", 192, None),
        ("tpu-v7", 24, None),
        ("h100", 64, None),
    ],
)
def test_slices_have_googles_shapes(hardware, chips, shape):
    assert slice_shape(hardware_named(hardware), chips) == shape


def test_a_count_that_is_no_slice_is_named_with_its_neighbours():
    assert no_such_slice(Cluster(hardware="tpu-v5p", chips=96)).endswith("have 64 or 128.")
    assert no_such_slice(Cluster(hardware="tpu-v6e", chips=512)) is None
    assert no_such_slice(Cluster(hardware="h100", chips=24)) is None
    assert "No slice of tpu-v5p has 48" in export_files(tpu_job(chips=48, batch=48, shard=16)).notes[0]


def test_a_mesh_lies_on_the_torus_if_each_axis_gets_whole_axes():
    v6e, v7 = hardware_named("tpu-v6e"), hardware_named("tpu-v7")
    assert [tp for tp in (1, 2, 4, 8, 16, 32) if lies_on_torus(v6e, (256 // tp, tp))] == [1, 16]
    assert lies_on_torus(v7, (64, 2))  # the two devices of a chip are an axis too
