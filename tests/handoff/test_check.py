import json

import pytest
from handoff.launches import EXAMPLES, GPT, LLAMA, QWEN, launch
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.handoff.launch import read_launch
from meshplan.launch_files.config_format import Given
from meshplan.spec.stages import chunk_layers


def has(value, **wanted):
    return {key: getattr(value, key) for key in wanted} == wanted


def split_of(job):
    layout = job.layout
    return chunk_layers(
        job.model.layers, layout.pp * layout.vpp, layout.first_stage_less, layout.last_stage_less
    )


def test_the_qwen_script_runs_out_of_memory_and_gets_a_fix(cli):
    result = cli("check", QWEN, "--hardware", "h100", "--json").json
    job = result["job"]
    assert job["model"]["name"] == "qwen3-30b-a3b"
    assert job["cluster"]["chips"] == 32
    assert job["workload"] == {"seq_len": 8192, "global_batch": 512, "precision": "bf16"}
    assert [job["layout"][key] for key in ("dp", "tp", "ep", "zero", "micro_batch")] == [32, 1, 8, 1, 2]
    assert not result["estimate"]["fits"]
    assert result["better"]["estimate"]["fits"]
    assert result["unmodelled"] == []
    assert any("$TP, $PP, $EP" in note for note in result["notes"])
    assert "This layout fits" in cli("check", QWEN, "--hardware", "h100").out


def test_megatrons_defaults_make_a_gpt():
    read = launch(GPT.replace(" --", "\n--"), "args.txt", chips=8)
    # 12 h² + 13 h a layer, the tied table, positions and the last norm.
    assert read.job.model.params == 24 * (12 * 2048**2 + 13 * 2048) + (50304 + 2048 + 2) * 2048
    assert has(read.job.layout, dp=8, zero=0)
    assert has(read.job.stack, dp_overlap=False)
    assert launch(json.dumps(GPT.split()), "args.json", chips=8).job == read.job


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        ("--num-virtual-stages-per-pipeline-rank 2", [3] * 8),
        ("--num-layers-per-virtual-pipeline-stage 2", [2] * 12),
        ("--decoder-first-pipeline-num-layers 5 --decoder-last-pipeline-num-layers 3", [5, 8, 8, 3]),
        (
            "--num-layers 22 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
            [5, 6, 6, 5],
        ),
        ("--pipeline-model-parallel-layout 'Et*6|(t*4|)*2,ttt|(tt|)*3tL'", None),
        ("--pipeline-model-parallel-layout 'Et*8|(t*8|)*2L'", [8, 8, 8, 0]),
    ],
)
def test_each_way_to_split_a_megatron_pipeline(flags, split):
    read = launch(f"{GPT} --pipeline-model-parallel-size 4 {flags}", chips=8)
    assert any("are priced as" in note for note in read.notes) == (split is None)
    assert split in (None, split_of(read.job))


@pytest.mark.parametrize(
    ("front", "chips"),
    [
        ("torchrun --nnodes=4:4 --nproc-per-node=8", 32),
        ("python -m torch.distributed.launch --nproc_per_node 4", 4),
        ("srun -N4 --ntasks-per-node=8 python", 32),
        ("#SBATCH -N 2\n#SBATCH --gres=gpu:h100:8\nsrun python -u", 16),
        ("#SBATCH --nodes=2 # two\ntorchrun --nnodes $SLURM_JOB_NUM_NODES --nproc_per_node 8", 16),
        ("mpirun -np 16 python", 16),
        ("deepspeed --num_nodes 2 --num_gpus 8", 16),
    ],
)
def test_chips_come_from_the_launcher(front, chips):
    assert launch(f"{front} pretrain_gpt.py {GPT}").job.cluster.chips == chips


def test_options_that_affect_cost_and_are_not_modelled_are_listed():
    read = launch(f"{GPT} --lr 1e-4 --fp32-residual-connection --save x --optimizer soap $MORE_ARGS", chips=8)
    assert read.unmodelled == ("--fp32-residual-connection", "--optimizer soap")
    assert any("$MORE_ARGS" in note for note in read.notes)
    assert read.job.recipe.loss == "plain"


def test_a_comment_that_cuts_a_command_short_is_pointed_out():
    read = launch(
        f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT} \\\n# --swiglu \\\n --context-parallel-size 2"
    )
    assert has(read.job.layout, cp=1)
    assert any("Line 3" in note for note in read.notes)


def test_selective_recomputation_is_of_the_attention_core_unless_modules_are_named():
    flags = f"{GPT} --num-experts 8 --recompute-granularity selective"
    assert launch(flags, chips=8).job.recipe.recompute_modules == ("attention",)
    assert (
        launch(f"{flags} --recompute-modules moe_act layernorm", chips=8).job.layout.recompute == "selective"
    )


@pytest.mark.parametrize(
    ("text", "more", "asks"),
    [
        (f"python pretrain_gpt.py {GPT}", {}, "Pass --chips"),
        (f"torchrun --nnodes $N --nproc_per_node 8 pretrain_gpt.py {GPT}", {}, "--chips N or --set N=VALUE"),
        (
            f"B=$(cat batch.txt); python x.py {GPT} --global-batch-size $B",
            {"chips": 8},
            "--batch or --set B=VALUE",
        ),
        (f'M=$(cat m); [ "$M" = a ] && X=--swiglu; python x.py {GPT} $X', {"chips": 8}, "--set M=VALUE"),
        (GPT.replace("--vocab-size 50304", ""), {"chips": 8}, "Pass --vocab"),
        (GPT, {"chips": 8, "variables": {"TYPO": "1"}}, "--set TYPO has no effect"),
        (f"{GPT} --tensor-model-parallel-size two", {"chips": 8}, "'two', but it should be a whole number"),
        (f"{GPT} --pipeline-model-parallel-size 5", {"chips": 10}, "cannot split 24 layers over 5"),
        ("python -m torchtitan.train --module mine --config big", {"chips": 8}, "Pass --model"),
        ('{"zero_optimization": {"stage": 2}}', {"chips": 8, **LLAMA}, "Pass --micro-batch"),
        ("deepspeed train.py --deepspeed gone.json", {"chips": 8}, "'gone.json', which was not found"),
        (
            "python -m MaxText.train base.yml ici_fsdp_parallelism=7 ici_tensor_parallelism=3",
            {"chips": 256},
            "21",
        ),
        ("echo hello", {}, "no training launch was found"),
        ("", {}, "no training launch was found"),
    ],
)
def test_what_cannot_be_resolved_is_asked_for(text, more, asks):
    with pytest.raises(InputError) as error:
        launch(text, **more)
    assert asks in str(error.value)
    assert "\0" not in str(error.value)


def test_torchtitans_run_script_and_its_older_toml():
    job = launch(
        "NGPU=8 MODULE=llama3 CONFIG=llama3_8b ./run_train.sh --training.seq-len 4096 --compile.enable"
    ).job
    assert has(job.workload, seq_len=4096, global_batch=8)
    assert has(job.layout, dp=8, zero=3, recompute="selective")
    assert job.stack.compile
    toml = """[model]\nname = "llama3"\nflavor = "70B"\n[training]\nlocal_batch_size = 2\nseq_len = 8192
        [parallelism]\ntensor_parallel_degree = 4\n[compile]\nenable = false
        [activation_checkpoint]\nmode = "full"\n"""
    job = launch(toml, "llama3_70b.toml", chips=64).job
    assert has(job.layout, dp=16, tp=4, micro_batch=2, recompute="full")
    assert (job.model.layers, job.stack.compile) == (80, False)


def test_deepspeed_json_alone_and_from_a_here_document():
    read = launch((EXAMPLES / "deepspeed-zero3.json").read_text(), "ds.json", chips=16, **LLAMA)
    assert has(read.job.workload, global_batch=128, precision="bf16")
    assert (read.job.recipe.offload, read.unmodelled) == (("optimizer",), ())
    loose = '// mine\n{"train_batch_size": 32, # in all\n "train_micro_batch_size_per_gpu": 2, // each\n}'
    assert launch(loose, "ds.json", chips=8, **LLAMA).job.microbatches == 2
    script = """STAGE=2
    cat > ds.json <<EOT
    {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": $STAGE},
     "bf16": {"enabled": "auto"}}
    EOT
    deepspeed --num_gpus 8 train.py --deepspeed ds.json --model_name_or_path meta-llama/Llama-2-7b-hf \\
      --bf16 True --per_device_train_batch_size 4 --gradient_accumulation_steps 2 \\
      --model_max_length 2048 --gradient_checkpointing
    """
    job = launch(script).job
    assert has(job.layout, zero=2, micro_batch=4, recompute="full")
    assert has(job.workload, global_batch=64, seq_len=2048, precision="bf16")
    assert job.model.name == "llama-2-7b"


def test_accelerate_yaml_with_fsdp_or_deepspeed():
    start = "compute_environment: LOCAL_MACHINE\nmixed_precision: bf16\nnum_machines: 4\nnum_processes: 32\n"
    fsdp = "distributed_type: FSDP\n"
    fsdp += "fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD, fsdp_offload_params: true}"
    read = launch(start + fsdp, "a.yaml", micro_batch=1, batch=64, **LLAMA)
    assert has(read.job.layout, dp=32, zero=3, shard=8)
    assert (read.job.recipe.offload, read.unmodelled) == (("optimizer", "weights"), ())
    deep = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 2, gradient_accumulation_steps: 4}"
    job = launch(start + deep, "a.yaml", micro_batch=2, **LLAMA).job
    assert (job.stack.framework, job.layout.zero, job.workload.global_batch) == ("deepspeed", 2, 256)


def test_maxtext_fills_its_open_axes():
    command = (
        "python3 MaxText/train.py MaxText/configs/base.yml global_parameter_scale=32 per_device_batch_size=4 "
    )
    command += (
        "ici_tensor_parallelism=4 compile_topology=v5p-128 compile_topology_num_slices=2 remat_policy=minimal"
    )
    job = launch(command, hardware="tpu-v5p").job
    assert has(job.cluster, chips=128, slices=2)
    assert has(job.layout, dp=32, shard=16, tp=4, micro_batch=16, recompute="selective")
    assert has(job.model, layers=32, hidden=8192, heads=64, ffn=28672)


def test_a_named_maxtext_model_wins_over_yaml_but_not_over_arguments():
    files = {"my.yml": "base_emb_dim: 2048\nbase_num_decoder_layers: 16\nper_device_batch_size: 1"}
    command = "python -m MaxText.train my.yml model_name=llama3-8b"
    assert launch(command, files=files, hardware="tpu-v5p", chips=8).job.model.name == "llama-3-8b"
    cut = launch(f"{command} base_num_decoder_layers=4", files=files, hardware="tpu-v5p", chips=8).job
    assert has(cut.model, layers=4, hidden=4096)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_reads_like_a_clean_one(encoding, tmp_path):
    text = QWEN.read_text().replace("\n", " \r\n")
    (tmp_path / "train.sh").write_bytes(text.encode(encoding))
    known = Given(cluster={"hardware": "h100"})
    assert read_launch(tmp_path / "train.sh", known).job == read_launch(QWEN, known).job


ODD_VALUES = [
    "0",
    "-1",
    "3",
    "1.5",
    "99999999999",
    "x",
    "$U",
    "'[1]*3'",
    "''",
    "true",
    "--",
    "{}",
    "[]",
    "null",
    "1e999",
]
SAMPLES = sorted([*EXAMPLES.glob("*-*.sh"), EXAMPLES / "deepspeed-zero3.json"])


@settings(max_examples=150)
@given(st.sampled_from(SAMPLES), st.randoms())
def test_a_damaged_launch_is_read_or_refused_in_words(path, random):
    words = path.read_text().split(" ")
    for at in random.sample([at for at, word in enumerate(words) if word], 2):
        name, equals, _ = words[at].rpartition("=")
        words[at] = name + equals + random.choice(ODD_VALUES) + "\n" * words[at].endswith("\n")
    try:
        outcome = str(launch(" ".join(words), path.name, chips=256, **LLAMA).job.cluster.chips)
    except InputError as error:
        outcome = str(error)
    assert outcome == "256" or (outcome.startswith(path.name) and "\0" not in outcome)
