"""The values of the Trainer's `optim`: transformers/training_args.py, OptimizerNames."""

from meshplan.spec.recipe import Recipe

# The optimizer and its state's type. None is the type of the weights that it updates.
OPTIMIZERS: dict[str, tuple[str, str | None]] = {
    **dict.fromkeys(("adamw_torch_fused", "adamw_torch", "adamw_hf", "adamw_apex_fused"), ("adamw", None)),
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), ("adamw", "8bit")
    ),
    "paged_adamw_32bit": ("adamw", "fp32"),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), ("lion", "fp32")),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), ("lion", "8bit")),
    **{name: (name, None) for name in ("adafactor", "sgd", "muon")},
}


def optim_of(recipe: Recipe, library: str | None) -> str:
    if recipe.optimizer in ("adafactor", "sgd"):
        return recipe.optimizer
    if library == "fsdp" and recipe.optimizer_state == "8bit":
        return "adamw_torch_8bit"  # torchao's, since bitsandbytes' cannot update sharded tensors
    follows = recipe.optimizer_state == ("fp32" if recipe.master_weights == "fp32" else "bf16")
    by_torch = recipe.optimizer == "adamw" and recipe.optimizer_state != "8bit"
    state = None if by_torch and (follows or library == "deepspeed") else recipe.optimizer_state
    return next(name for name, meaning in OPTIMIZERS.items() if meaning == (recipe.optimizer, state))
