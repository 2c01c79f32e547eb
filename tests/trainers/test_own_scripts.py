"""Commands that start a user's own script, where only its options or its file say what it does."""

import pytest
from handoff.launches import launch

from meshplan.errors import InputError
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.models import preset_called
from meshplan.spec.change import changed
from meshplan.trainers.presets import with_recipe

MODEL = "--model_name_or_path Qwen/Qwen2.5-7B --per_device_train_batch_size 2 --max_seq_len 1024"
FILES = {
    "plain.yaml": "model_name_or_path: Qwen/Qwen2.5-7B\nper_device_train_batch_size: 2\nmax_length: 512",
    "factory.yaml": "model_name_or_path: Qwen/Qwen2.5-7B\nstage: sft\ntemplate: qwen",
    "tune.yaml": "model: {_component_: torchtune.models.llama3.llama3_8b}\ntokenizer: {max_seq_len: 64}\n"
    "optimizer: {_component_: torch.optim.AdamW}\nbatch_size: 1",
    "old.toml": '[model]\nname = "llama3"\nflavor = "8B"\n[training]\nbatch_size = 1',
    "unwrapped.yaml": "distributed_type: FSDP\nnum_processes: 8\n"
    "fsdp_config: {fsdp_auto_wrap_policy: NO_WRAP}",
}


@pytest.mark.parametrize(
    ("command", "title"),
    [
        ("train.py plain.yaml", "Transformers"),
        ("main.py --config=plain.yaml", "Transformers"),
        ("src/train.py factory.yaml", "LLaMA-Factory"),
        ("recipes/full_finetune_distributed.py --config tune.yaml batch_size=2", "torchtune"),
        ("train.py plain.yaml\npython upload.py plain.yaml", "Transformers"),
    ],
)
def test_a_script_is_known_by_the_file_that_it_is_given(command, title):
    found = launch(f"torchrun --nproc_per_node 4 {command}", files=FILES)
    assert (found.config_format.title, found.job.cluster.chips) == (title, 4)


def test_a_file_that_is_missing_is_named():
    with pytest.raises(InputError, match=r"'lost\.yaml', which was not found"):
        launch("torchrun --nproc_per_node 4 train.py lost.yaml")


def test_torchtitans_first_script_takes_its_gpus_from_the_environment():
    assert launch("NGPU=4 CONFIG_FILE=old.toml ./run_llama_train.sh", files=FILES).job.cluster.chips == 4


def test_a_launcher_behind_pythons_own_switches_is_not_one_process():
    with pytest.raises(InputError, match="Pass --chips N"):
        launch(f"python -u -m torch.distributed.run --nproc_per_node $(count) train.py {MODEL}")


def test_deepspeeds_own_examples_give_the_stage_by_a_flag():
    job = launch(f"deepspeed --num_gpus 8 main.py {MODEL} --deepspeed --zero_stage 3 --lora_dim 64").job
    assert (job.layout.zero, job.workload.precision, job.recipe.lora.rank) == (3, "bf16", 64)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"deepspeed --num_gpus 8 main.py {MODEL} --deepspeed", "that the script builds"),
        (f"accelerate launch --num_processes 8 train.py {MODEL}", "saved configuration"),
        (f"accelerate launch --config_file unwrapped.yaml train.py {MODEL}", "NO_WRAP"),
        (f"torchrun --nproc_per_node 8 a.py {MODEL} --fsdp shard_grad_op offload", "without resharding"),
        (f"python finetune_qlora.py {MODEL}", "any LoRA"),
        (f"python train.py {MODEL} --lora_alpha 32", "any LoRA"),
    ],
)
def test_what_the_options_do_not_show_is_reported(command, words):
    (option,) = launch(command, files=FILES).unmodelled
    assert words in option


@pytest.mark.parametrize(
    ("path", "preset"),
    [
        ("/models/Mistral-7B-Instruct-v0.3", "mistral-7b-v0.3"),
        ("/models/Mistral-7B-v0.1", "mistral-7b"),
        ("/cache/modelscope/Qwen/Qwen2___5-7B-Instruct", "qwen2.5-7b"),
        ("/cache/hub/models--Qwen--Qwen3-8B/snapshots/b968826d", "qwen3-8b"),
    ],
)
def test_a_folder_names_its_model(path, preset):
    assert preset_called(path).name == preset


@pytest.mark.parametrize("edit", ["cp other.yaml plain.yaml", "envsubst < template.yaml > plain.yaml"])
def test_a_file_that_the_script_replaces_withholds_the_verdict(edit):
    assert launch(f"{edit}\npython train.py plain.yaml", files=FILES).unseen == (
        "its own edits to plain.yaml",
    )


def test_an_unknown_value_in_a_here_document_is_asked_for_only_if_it_matters():
    def written(line):
        return launch(f"cat > a.yaml <<EOF\n{FILES['plain.yaml']}\n{line}\nEOF\npython train.py a.yaml")

    assert written("output_dir: $OUT/run").job.workload.seq_len == 512
    for line in ("gradient_checkpointing: $X", "$X"):
        with pytest.raises(InputError, match="--set X=VALUE"):
            written(line)


def test_a_quantised_checkpoint_is_known_by_its_name():
    job = launch("trl sft --model_name_or_path Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4 --use_peft", chips=1).job
    assert (job.model.name, job.recipe.lora.base) == ("qwen2.5-7b", "4bit")


def test_advice_removes_a_bare_switch_as_argparse_would_refuse_a_value():
    found = launch(f"python train.py {MODEL} --gradient_checkpointing")
    wanted = with_recipe(changed(found.job, layout={"recompute": "none"}))
    (change,) = found.options.changes_to(found.config_format.settings_for(wanted, found.options))
    assert (change.option, change.new) == ("--gradient_checkpointing", None)


def test_a_long_script_opens_only_a_few_files():
    opened = set()

    def open_file(path):
        opened.add(path)
        return (path, FILES["plain.yaml"]) if path.endswith(".yaml") else None

    script = "".join(f"python train.py {run}.yaml\n" for run in range(300))
    parse_launch(script, "sweep.sh", Given(cluster={"hardware": "h100"}), open_file)
    assert "299.yaml" in opened
    assert len(opened) < 20
