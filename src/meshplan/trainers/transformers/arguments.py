"""The options of a training script, under one set of names however the script spells them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from meshplan.launch_files.options import Options, key_of

MICRO_BATCH, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
CHECKPOINTING = "gradient_checkpointing"
EVERY_N_LAYERS, CHECKPOINT_OFFLOAD = (
    f"{CHECKPOINTING}_kwargs.{key}" for key in ("every_n_layers", "offload")
)
SYNC_EACH_BATCH = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
EXPERTS = "model_init_kwargs.experts_implementation"
LIGER, LIGER_LOSS, LIGER_LAYERS = (
    "use_liger_kernel",
    "liger_kernel_config.fused_linear_cross_entropy",
    "liger_kernel_config.rms_norm",
)

# Every key that the reader asks for, by its name in TRL, with the other names that scripts give it.
SPELLINGS: dict[str, tuple[str, ...]] = {
    "model_name_or_path": ("model_name", "model_path", "model_id", "base_model", "model"),
    "config_name": (),
    "max_length": (
        "max_seq_length",
        "block_size",
        "model_max_length",
        "cutoff_len",
        "seq_length",
        "max_seq_len",
    ),
    "document_len": (),
    "packing": (),
    MICRO_BATCH: (),
    ACCUMULATION: (),
    "bf16": (),
    "fp16": (),
    "dtype": ("torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype"),
    "attn_implementation": ("model_init_kwargs.attn_implementation",),
    EXPERTS: ("experts_implementation",),
    "torch_compile": (),
    "optim": (),
    CHECKPOINTING: ("activation_checkpointing",),
    EVERY_N_LAYERS: ("activation_checkpointing_kwargs.every_n_layers",),
    CHECKPOINT_OFFLOAD: ("activation_checkpointing_kwargs.offload",),
    "activation_offloading": (),
    LIGER: ("use_liger", "enable_liger_kernel"),
    LIGER_LOSS: (),
    LIGER_LAYERS: (),
    "chunked_loss": (),  # whether the script's own loss is chunked, with or without Liger
    "use_peft": ("use_lora", "lora_enable", "use_peft_lora", "lora"),
    "finetuning_type": ("peft_method", "peft_type", "train_type", "tuner_type"),  # lora, qlora or full
    "lora_r": ("lora_rank", "lora_dim"),
    "lora_target_modules": ("lora_target", "target_modules"),
    "adapter_dtype": (),
    "use_qlora": ("q_lora", "qlora"),
    "load_in_4bit": ("use_4bit_quantization", "use_4bit"),
    "load_in_8bit": ("use_8bit_quantization", "use_8bit"),
    "quantization_bit": ("bits", "quant_bits"),
    "deepspeed": ("deepspeed_config",),
    "fsdp": (),
    "reduce_dtype": (),
    SYNC_EACH_BATCH: (),
}


@dataclass(frozen=True)
class Script:
    """A kind of training script, such as TRL's: its defaults, and its names for the options."""

    title: str
    defaults: Mapping[str, object] = field(default_factory=dict)  # by key of SPELLINGS
    # By key of SPELLINGS, this script's own names. They take the place of the usual ones.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    casts_quantised_adapters: bool = False  # to bf16, over a quantised base


UNSEEN = Script("your script")  # only its launcher's configuration was given
TRAINER = Script("transformers' Trainer")
# trl/trainer/{base,sft,model}_config.py. PEFT chooses the targets.
TRL = Script(
    "TRL 1.20",
    {
        **{MICRO_BATCH: 8, "max_length": 1024, "bf16": True, "dtype": "float32", CHECKPOINTING: True},
        **{"chunked_loss": True, "use_peft": False, "lora_r": 16, "lora_target_modules": "default"},
    },
    casts_quantised_adapters=True,
)
# Known by `max_seq_length` or `torch_dtype`, which later releases renamed.
EARLY_TRL = Script(
    "TRL before 1.0",
    {
        **{MICRO_BATCH: 8, "max_length": 1024, "dtype": "float32"},
        **{"use_peft": False, "lora_r": 16, "lora_target_modules": "default"},
    },
)


class Arguments(Options):
    """A launch's options. The methods below take a key of SPELLINGS, and look under all of its names."""

    def __init__(self, script: Script = TRAINER, *, as_flags: bool = False) -> None:
        super().__init__()
        self.script = script
        self.as_flags = as_flags  # the script gets them on its command line, and not in a file
        self.notes: list[str] = []
        self.sharded_by: str | None = None  # fsdp or deepspeed, once the launcher's configuration is read

    def names(self, key: str) -> tuple[str, ...]:
        return self.script.spellings.get(key) or (key, *SPELLINGS.get(key, ()))

    def name(self, key: str) -> str:
        """The name under which the launch gives this option, or would.

        Also sets the script's default for it.
        """
        names = self.names(key)
        self.accept(*names)
        name = next(filter(self.has, names), names[0])
        if key in self.script.defaults:
            self.set_defaults({name: self.script.defaults[key]})
        return name

    def states(self, key: str) -> bool:
        return any(map(self.has, self.names(key)))

    def is_on(self, key: str) -> bool:
        name = self.name(key)
        negation = f"no-{key_of(name)}"  # HfArgumentParser adds one for each switch that is on by default
        return not self.present(negation) and self.truth(name)

    def word(self, key: str) -> str:
        """The value in lower case. Empty if there is none."""
        word = (self.text(self.name(key)) or "").strip().lower()
        return "" if word in ("none", "null") else word

    def number(self, key: str) -> int | None:
        return self.whole(self.name(key))

    def add_as(self, name: str, spelling: str, value: object) -> None:
        """Add an option under the name that the reader asks for. Messages and advice keep `spelling`."""
        self.add_document({name: value})
        self.spellings[key_of(name)] = spelling
