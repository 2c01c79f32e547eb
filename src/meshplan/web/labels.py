"""What the page calls each key of its state. Its fields and its messages both take their words from here."""

import re

from meshplan.errors import InputError, Key

_SHARED = {
    "model": "Model",
    "hardware": "Hardware",
    "chips": "Chips",
    "seq_len": "Sequence",
    "batch": "Batch",
    "profile": "Profile",
    "precision": "Precision",
    "price": "$ per chip-hour",
    "chips_per_node": "Chips per node",
    "slices": "TPU slices",
    "scale_out_gbit_per_chip": "Network, Gbit/s",
    "hbm_gib": "Memory, GiB",
}
_PLAN = {
    "tokens": "Tokens to train",
    "trainer": "Trainer",
    "dp": "Data (DP)",
    "tp": "Tensor (TP)",
    "pp": "Pipeline (PP)",
    "cp": "Context (CP)",
    "ep": "Expert (EP)",
    "etp": "Expert TP",
    "micro_batch": "Microbatch",
    "zero": "ZeRO stage",
    "shard": "ZeRO group size",
    "vpp": "Chunks per stage",
    "first_stage_less": "Layers off first stage",
    "last_stage_less": "Layers off last stage",
    "schedule": "Schedule",
    "recompute": "Recompute",
    "sp": "Sequence parallel",
    "tp_overlap": "TP overlap",
    "export": "Export to",
    "document_len": "Document length",
    "attention": "Attention kernel",
    "compile": "Compile",
    "dp_overlap": "DP overlap",
    "year": "Software year",
    "exact": "Priced as stated",
    "variables": "Script variables",
    "vocab": "Vocabulary",
    "chosen": "The chosen layout",
    "versus": "The compared layout",
}
_RECIPE = {
    "sharded_by": "Sharded by",
    "optimizer": "Optimizer",
    "master_weights": "Master weights",
    "optimizer_state": "Optimizer state",
    "gradients": "Gradients",
    "gradient_traffic": "Gradient traffic",
    "reduce_each_microbatch": "Reduce each microbatch",
    "fp8_weights": "fp8 weights",
    "fp8_attention": "fp8 attention",
    "loss": "Loss kernel",
    "loss_parallel": "Parallel loss",
    "fused_kernels": "Fused kernels",
    "dispatcher": "Dispatcher",
    "expert_kernels": "Expert kernels",
    "ep_overlap": "EP overlap",
    "routing": "Routing",
    "capacity_factor": "Capacity factor",
    "cuda_graphs": "CUDA graphs",
    "cp_exchange": "CP exchange",
    "offload": "Offload",
    "offload_share": "Share offloaded",
    "recompute_layers": "Layers recomputed",
    "recompute_modules": "Parts recomputed",
    "lora": "Train",
    "lora.rank": "LoRA rank",
    "lora.targets": "LoRA targets",
    "lora.base": "Frozen weights",
    "lora.fp32_activations": "fp32 activations",
}
_WHY = {
    "mode": "Speeds",
    "hidden": "Residual width D",
    "ffn": "Feed-forward width F",
    "layers": "Layers L",
    "experts": "Experts E",
    "active_experts": "Active experts k",
    "shared_experts": "Shared experts s",
    "active_params": "Active parameters",
    "peak_tflops": "Peak in TFLOP/s",
    "link_gbyte_s": "Fast link in GB/s",
    "network_gbyte_s": "Network per chip in GB/s",
    "hbm_gb": "Memory in GB",
    "domain": "Chips on the fast link",
    "flops_factor": "Sustained share of the peak",
    "link_factor": "Sustained share of the fast link",
    "network_factor": "Sustained share of the network",
    "tp": "Tensor-parallel degree",
    "pp": "Pipeline stages",
    "ep": "Expert-parallel degree",
    "microbatches": "Microbatches",
    "dp_axes": "Torus axes for FSDP",
    "tp_axes": "Torus axes for TP",
    "alone_axes": "Torus axes for data parallelism alone",
    "members": "Chips in the ring",
    "array_gb": "Array size in GB",
    "tokens": "Tokens in the run",
    "mfu": "MFU",
    "bytes_per_param": "Bytes per parameter",
}
_BUDGET = {
    "by": "Kind of budget",
    "flops": "Training FLOPs",
    "days": "Days",
    "money": "Dollars",
    "target_loss": "Target loss",
    "law": "Scaling law",
    "moe": "Kind of model",
    "experts": "Experts",
    "top_k": "Active experts",
    "inference_tokens": "Tokens to serve",
    "unique_tokens": "Unique tokens",
    "max_params": "Largest model",
    "params_column": "Column of sizes",
    "tokens_column": "Column of tokens",
    "flops_column": "Column of FLOPs",
    "loss_column": "Column of losses",
    "unique_tokens_column": "Column of unique tokens",
}
LABELS = _SHARED | {
    f"{view}.{name}": label
    for view, labels in {"plan": _PLAN, "plan.recipe": _RECIPE, "why": _WHY, "budget": _BUDGET}.items()
    for name, label in labels.items()
}

# Where a job's key or a command's flag is not the page's key.
_RENAMED = {"global_batch": "batch", "framework": "trainer", "trainers": "trainer", "to": "export"}
_RENAMED |= {"scale_out_gbit": "scale_out_gbit_per_chip", "set": "variables"}
_SECTIONS = ("cluster", "workload", "layout", "stack")
_NO_FIELD = {"--moe": "experts", "--vocab": "the vocabulary (with meshplan budget --vocab)"}
_FLAG = r"--[a-z]+(?:-[a-z]+)*"
_DOTTED_KEY = rf"(?:{'|'.join(_SECTIONS)}|recipe|recipe\.lora)\.(?!lora\.)\w+"
_BARE_KEY = r"[a-z]+(?:_[a-z]+)+|vpp"
_MENTION = re.compile(rf"(?<![\w'./-])(?:{_FLAG}|{_DOTTED_KEY}|{_BARE_KEY})(?![\w'-])")
# Beside a trainer's own options, a flag is ours if the user is told to pass it, or no trainer has it.
_OUR_FLAG = rf"(?<=[Pp]ass ){_FLAG}|--set|--vocab|--scale-out-gbit"
_SURE_MENTION = re.compile(rf"(?<![\w'./-])(?:{_OUR_FLAG}|{_DOTTED_KEY})(?![\w'-])")


def state_key(field: str | None, view: str) -> str | None:
    """The key of the page's state that a request's key, a job's dotted key or a flag stands for."""
    steps = (field or "").removeprefix("--").replace("-", "_").split(".")
    if not (name := next((step for step in steps if step not in _SECTIONS), "")):
        return None
    if name == "recipe":
        return ".".join(["plan", *(step for step in steps if not step.isdigit())])
    if view == "plan" and (in_recipe := name.replace("lora_", "lora.")) in _RECIPE:
        return f"plan.recipe.{in_recipe}"
    name = _RENAMED.get(name, name)
    return name if name in _SHARED else f"{view}.{name}"


def for_page(text: str, view: str, field: str | None = None) -> str:
    """For plain text, whose keys and flags can be known only by their spelling. `field` is its subject."""

    def labelled(mention: re.Match[str]) -> str:
        label = LABELS.get(state_key(mention[0], view) or "")
        return _NO_FIELD.get(mention[0]) or (f"“{label}”" if label else mention[0])

    if field and "." not in field:  # a plain word such as `days` is a key only as the message's subject
        text = re.sub(rf"^{re.escape(field)}(?=:| is | cannot )", labelled, text)
    return _MENTION.sub(labelled, re.sub("^layout: ", "", text))


def for_page_with_options(text: str) -> str:
    """For text that quotes a trainer's options, which must stay as they are."""

    def labelled(mention: re.Match[str]) -> str:
        label = LABELS.get(state_key(mention[0], "plan") or "")
        return f"“{label}”" if label else mention[0]

    return _SURE_MENTION.sub(labelled, text).replace("Pass “", "Fill in “").replace("pass “", "choose “")


def worded(error: Exception, view: str) -> str:
    """A refusal, with the labels of the page's fields in place of keys."""

    def label(key: Key) -> str:
        found = LABELS.get(state_key(key.name, view) or "")
        return f"“{found}”" if found else str(key)

    return for_page(error.worded(label) if isinstance(error, InputError) else str(error), view)
