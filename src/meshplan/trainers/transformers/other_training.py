"""Refuse launches that run more than one model or pass, such as DPO and GRPO. A job cannot describe them."""

import re

from meshplan.errors import InputError
from meshplan.launch_files.shell.unknown import known_part
from meshplan.trainers.transformers.arguments import Arguments

_METHODS = {
    **{name: name.upper() for name in ("dpo", "kto", "orpo", "cpo", "ipo", "bco", "xpo", "gkd")},
    **{name: name.upper() for name in ("grpo", "ppo", "rloo", "gspo", "dapo", "rlhf")},
    **dict.fromkeys(("reward", "rm", "prm"), "reward"),
    **{"simpo": "SimPO", "distillation": "distillation"},
}
# Options whose value names the method, and options that only one kind of method has.
_NAMING = ("stage", "rlhf_type", "rl", "pref_loss")
_TELLING = {
    **dict.fromkeys(("num_generations", "reward_funcs", "use_vllm"), "GRPO"),
    **dict.fromkeys(("reward_model_path", "num_ppo_epochs", "kl_coef"), "PPO"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "KTO"),
    **dict.fromkeys(("precompute_ref_log_probs", "dpo_beta", "pref_beta", "ref_model", "beta"), "DPO"),
    **dict.fromkeys(("center_rewards_coefficient", "reward_model"), "reward"),
    "teacher_model_name_or_path": "distillation",
}
_VISION_OPTIONS = (
    *("vision_tower", "mm_projector_type", "image_folder", "freeze_vision_tower", "freeze_vit"),
    *("tune_mm_vision", "max_pixels", "image_max_pixels", "video_max_pixels", "image_size", "processor_type"),
)
_VISION = re.compile(r"(?<![a-z])(vlm?|vision|llava|pixtral|paligemma|idefics|internvl|smolvlm)(?![a-z])")


def method_named(text: str) -> str | None:
    return next(filter(None, map(_METHODS.get, re.findall(r"[a-z]+", known_part(text).lower()))), None)


def refuse_other_training(arguments: Arguments, program: str, *, model_given: bool) -> None:
    """Raise InputError for preference, reinforcement, reward and vision training."""
    signs = [(method_named(program), program)]
    signs += [(method_named(arguments.peek(key) or ""), arguments.spelled(key)) for key in _NAMING]
    signs += [(method, arguments.spelled(key)) for key, method in _TELLING.items() if _is_set(arguments, key)]
    for method, sign in signs:
        if method:
            raise InputError(
                f"it is {method} training (it has {known_part(sign)[:80]}), which runs further models or "
                "passes that meshplan does not price. It checks pre-training and supervised fine-tuning."
            )
    model = "" if model_given else arguments.peek(arguments.name("model_name_or_path")) or ""
    visual = [arguments.spelled(key) for key in _VISION_OPTIONS if _is_set(arguments, key)]
    visual += [
        name for name in map(known_part, (program, model.rpartition("/")[2])) if _VISION.search(name.lower())
    ]
    if visual:
        raise InputError(
            f"it trains with a vision tower (it has {visual[0][:80]}), which meshplan does not price. "
            "For the text decoder alone, use meshplan estimate with the model's config.json."
        )


def _is_set(arguments: Arguments, key: str) -> bool:
    return arguments.has(key) and (arguments.peek(key) or "").lower() not in ("false", "none", "null")
