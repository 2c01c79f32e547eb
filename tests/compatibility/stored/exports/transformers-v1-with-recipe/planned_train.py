"""Train a causal language model with TRL's SFTTrainer. launch.sh holds the planned options.

It takes the options of `trl sft`, and those of `Options` below. Each step prints a line that
`meshplan calibrate --log` reads.
"""

import dataclasses
import hashlib
import os
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset, load_dataset
from filelock import FileLock
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
)
from transformers.distributed import DistributedConfig
from trl import ModelConfig, SFTConfig, SFTTrainer, get_peft_config, get_quantization_config


@dataclasses.dataclass
class Options:
    config_name: str = ""  # the model's shape, where there are no weights to start from
    tokenizer_name: str = ""
    data_path: str = ""  # without it, the data is random tokens
    document_len: int | None = None  # of the random documents
    chunked_loss: bool = True  # false computes the loss from whole logits, which is faster and takes more memory
    adapter_dtype: str | None = None
    reduce_dtype: str | None = None  # of the gradients that FSDP sends


class PlannedTrainer(SFTTrainer):
    def __init__(self, options, **keywords):
        super().__init__(**keywords)
        self.chunked_loss = options.chunked_loss
        if options.adapter_dtype:
            for weight in self.model.parameters():
                if weight.requires_grad:
                    weight.data = weight.data.to(getattr(torch, options.adapter_dtype))
        if options.reduce_dtype and self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            policy = plugin.mixed_precision_policy or torch.distributed.fsdp.MixedPrecisionPolicy()
            reduce_dtype = getattr(torch, options.reduce_dtype)
            plugin.mixed_precision_policy = dataclasses.replace(policy, reduce_dtype=reduce_dtype)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        compute = SFTTrainer.compute_loss if self.chunked_loss else Trainer.compute_loss
        return compute(self, model, inputs | {"use_cache": False}, return_outputs, num_items_in_batch)


class StepLog(TrainerCallback):
    """Prints each step's time and the peak memory, in the form of Megatron's log."""

    def __init__(self, sequences):
        self.sequences = sequences

    def on_step_begin(self, args, state, control, **_):
        self.started = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        memory = ""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            memory = f" memory (MB) | max allocated: {allocated / 2**20:.0f} | max reserved: {reserved / 2**20:.0f}"
        if state.is_world_process_zero:
            print(
                f"\niteration {state.global_step}/{state.max_steps} | global batch size: {self.sequences} | "
                f"elapsed time per iteration (s): {time.perf_counter() - self.started:.4f} |{memory}",
                flush=True,
            )


def random_weights(config_name, output_dir):
    """A folder with an untrained model. One process makes it, so a host never holds a copy for each GPU."""
    if not config_name:
        sys.exit("Set MODEL to the weights to start from, or MODEL_CONFIG to a config.json.")
    config = AutoConfig.from_pretrained(config_name)
    folder = Path(output_dir) / f"untrained-{hashlib.sha256(config.to_json_string().encode()).hexdigest()[:8]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(f"{folder}.partial")
            os.rename(f"{folder}.partial", folder)
    return str(folder)


def tokenizer_for(options, weights):
    if options.data_path and not (options.tokenizer_name or weights):
        sys.exit("Set TOKENIZER: a model with random weights has none of its own to read DATA_PATH with.")
    if options.data_path or options.tokenizer_name:
        return AutoTokenizer.from_pretrained(options.tokenizer_name or weights)
    stand_in = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    return PreTrainedTokenizerFast(tokenizer_object=stand_in, eos_token="<end>")


def dataset_for(options, args, vocabulary, sequences):
    path = Path(options.data_path)
    if path.is_file():
        kind = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}.get(path.suffix, "text")
        return load_dataset(kind, data_files=str(path), split="train")
    if options.data_path:
        return load_dataset(options.data_path, split="train")
    length = options.document_len or args.max_length
    shape = sequences * (args.max_length // length), length  # one step's worth, which is seen again and again
    tokens = torch.randint(1, vocabulary, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return Dataset.from_dict({"input_ids": tokens.numpy()})


def parallel_size(name):
    return int(os.environ.get(f"PARALLELISM_CONFIG_{name}_SIZE", 1))


def build_trainer(words):
    # Weights are made before SFTConfig joins the process group, which would have each rank make a part.
    options, model_args, rest = HfArgumentParser((Options, ModelConfig)).parse_args_into_dataclasses(
        words, return_remaining_strings=True
    )
    output_dir = dict(zip(rest, rest[1:], strict=False)).get("--output_dir", "output")
    weights = model_args.model_name_or_path or random_weights(options.config_name, output_dir)
    (args,) = HfArgumentParser(SFTConfig).parse_args_into_dataclasses(rest)
    loading = {"dtype": model_args.dtype, "attn_implementation": model_args.attn_implementation}
    loading["use_kernels"] = False  # kernels from the Hub would replace Liger's, or those that were priced
    if parallel_size("TP") > 1:  # transformers splits and shards the model itself, as it loads
        loading["distributed_config"] = DistributedConfig(
            tp_size=parallel_size("TP"),
            fsdp_size=parallel_size("DP_SHARD"),
            dp_replicate_size=parallel_size("DP_REPLICATE"),
            fsdp_mixed_precision=args.mixed_precision != "no",
        )
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    args.liger_kernel_config = {"cross_entropy": False}  # Liger replaces the layers' kernels, not the loss
    replicas = args.world_size // (parallel_size("TP") * parallel_size("CP"))
    sequences = replicas * args.per_device_train_batch_size * args.gradient_accumulation_steps
    if parallel_size("TP") > 1:  # or Accelerate would shard it again
        os.environ |= {"ACCELERATE_USE_FSDP": "false", "ACCELERATE_USE_PARALLELISM_CONFIG": "false"}
    vocabulary = AutoConfig.from_pretrained(weights).get_text_config().vocab_size
    return PlannedTrainer(
        options,
        model=weights,
        args=args,
        train_dataset=dataset_for(options, args, vocabulary, sequences),
        processing_class=tokenizer_for(options, model_args.model_name_or_path),
        quantization_config=get_quantization_config(model_args),
        peft_config=get_peft_config(model_args),
        callbacks=[StepLog(sequences)],
    )


if __name__ == "__main__":
    trainer = build_trainer(sys.argv[1:])
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)  # it saves after the last step
    trainer.end()
