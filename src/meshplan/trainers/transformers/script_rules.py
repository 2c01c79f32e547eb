"""What the training script needs, whichever library spreads it over the chips."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy import logical_not as no

from meshplan.spec.columns import SELECTIVE, coded
from meshplan.spec.model import Model
from meshplan.spec.module_names import modules_of
from meshplan.trainers.base import Candidates, Rule

# The families whose norms Liger Kernel 0.8.7 replaces: liger_kernel/transformers/monkey_patch.py.
_LIGER_FAMILIES = frozenset(
    {
        *("deepseek_v2", "deepseek_v3", "deepseek_v4", "exaone4", "falcon_h1", "gemma", "gemma2"),
        *("gemma3_text", "gemma4_text", "glm4", "gpt_oss", "granite", "hunyuan_v1_dense", "hunyuan_v1_moe"),
        *("llama", "llama4_text", "ministral", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "qwen2"),
        *("qwen2_5_vl_text", "qwen2_vl_text", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
        *("qwen3_next", "qwen3_vl_moe_text", "qwen3_vl_text", "smollm3"),
    }
)
NAIVE_FAMILIES = ("bloom", "deepseek_v4", "mpt")  # their modeling files support no other attention


@lru_cache(maxsize=64)
def has_liger_kernels(model: Model) -> bool:
    from meshplan.trainers.transformers.model_config import family_of

    return family_of(model) in _LIGER_FAMILIES


def rules(jobs: Candidates) -> Iterator[Rule]:
    model, recipe = jobs.model, jobs.recipe
    yield jobs.layout.recompute != SELECTIVE, "recompute none or full"
    yield np.asarray(jobs.stack.attention != "flash1"), "an attention kernel other than flash1"
    is_naive = jobs.stack.attention == "naive"
    yield (
        np.asarray(is_naive or model.family not in NAIVE_FAMILIES),
        "attention naive: this family has no other",
    )
    yield np.isin(recipe.offload_share, (0, 1)), "no offload_share: it offloads all activations or none"
    yield no(recipe.fp8_attention), "fp8_attention off"
    yield recipe.has("cuda_graphs", "none"), "cuda_graphs none"
    yield from _kernels(jobs)
    # training_args.py, OptimizerNames
    yield no(recipe.has("optimizer", "muon")), "an optimizer other than muon"
    yield (
        no(recipe.has("optimizer", "sgd", "adafactor") & recipe.has("optimizer_state", "8bit")),
        "adamw or lion for optimizer_state 8bit",
    )
    yield (
        no(recipe.has("optimizer", "lion") & recipe.has("optimizer_state", "bf16")),
        "fp32 or 8bit state for lion",
    )
    # modeling_utils.py, every_n_layers
    counts = sorted({-(-model.layers // every) for every in range(1, model.layers + 1)}, reverse=True)
    examples = " or ".join(map(str, counts[1:4] or counts))
    yield (
        np.isin(recipe.recompute_layers, [0, *counts]),
        f"recompute_layers that come to every nth layer, such as {examples}",
    )
    if model.moe:
        yield recipe.has("routing", "learned"), "routing learned"
        yield recipe.capacity_factor == 0, "no capacity_factor: its experts drop no tokens"
        yield no(recipe.ep_overlap), "ep_overlap off"
    yield from _adapters(jobs)


def _kernels(jobs: Candidates) -> Iterator[Rule]:
    recipe = jobs.recipe
    if jobs.stack.compile:
        yield recipe.fused_kernels, "fused_kernels on with compile, which fuses them"
        return
    # loss/loss_utils.py makes an fp32 copy of the logits, even for Liger's cross-entropy.
    yield no(recipe.has("loss", "fused")), "loss plain or chunked, or else compile"
    yield (
        no(recipe.fused_kernels) | has_liger_kernels(jobs.model),
        "fused_kernels off: Liger Kernel has none for this family of models",
    )
    yield no(recipe.fused_kernels) | (jobs.layout.tp == 1), "tp 1 for Liger's fused_kernels"


def _adapters(jobs: Candidates) -> Iterator[Rule]:
    recipe, precision = jobs.recipe, jobs.workload.precision
    quantised = recipe.has("lora_base", "8bit", "4bit")
    yield (recipe.lora_rank == 0) | (precision != "fp8"), "a precision other than fp8 for LoRA"
    yield no(recipe.has("lora_targets", "head")), "no adapter on the head: TRL's SFTTrainer refuses one"
    yield no(recipe.has("lora_base", "16bit")) | (precision != "fp32"), "a LoRA base of fp32 to train in fp32"
    yield (
        no(recipe.lora_fp32_activations) | (quantised & (precision != "fp32")),
        "a quantised base and a 16-bit precision for fp32_activations",
    )
    # integrations/bitsandbytes.py replaces only nn.Linear, and experts are stacked parameters.
    yield no(quantised) | (jobs.model.moe is None), "an unquantised base: bitsandbytes skips stacked experts"
    for module, targets in modules_of(jobs.model).items():
        if len(targets) > 1:
            chosen = recipe.lora_targets & coded("lora_targets", targets)
            yield (
                (chosen == 0) | (chosen == coded("lora_targets", targets)),
                f"LoRA on all or none of {', '.join(targets)}: they are one matrix, {module}",
            )
