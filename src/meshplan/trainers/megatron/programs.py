"""Programs that take Megatron's flags and do not train a language model with them."""

import re

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Options

# They convert, prepare or serve. A script may well run one before it trains.
TOOLS = re.compile(
    r"(^|/)(\w*(convert|hf2m|preprocess_data|text_generation|_inference|checkpoint_util|merge_mp)\w*)\.py$"
)
_DECODER = "For a decoder of the same size, describe it in a model file and run meshplan estimate."
_OTHER_WORK = (
    ("BERT, an encoder", r"pretrain_bert|pretrain_ict", ("--bert-no-binary-head",), _DECODER),
    ("T5, an encoder and a decoder", r"pretrain_(t5|ul2)", ("--decoder-num-layers",), _DECODER),
    ("Retro, which has a retriever", r"pretrain_retro", ("--retro-add-retriever",), _DECODER),
    ("a vision model", r"pretrain_vi(sion|t)", ("--vision-pretraining",), _DECODER),
    (
        "by reinforcement learning, which also generates text",
        r"train_rl",
        ("--perform-rl-step", "--rollout-batch-size", "--actor-num-nodes", "--advantage-estimator"),
        "For its training steps alone, run meshplan estimate with its model and layout.",
    ),
)
_VISION_PROGRAM = re.compile(r"pretrain_(vlm|llava)|multimodal/train|(_|\d)vl/")
_VISION_FLAGS = ("--vision-model-type", "--img-h", "--image-size", "--freeze-ViT")


def refuse_other_work(call: Invocation, flags: Options, notes: list[str]) -> None:
    program = call.program[-200:]
    for work, name, signs, way_forward in _OTHER_WORK:
        if re.search(name, program) or any(map(flags.has, signs)):
            raise InputError(f"it trains {work}, and meshplan prices decoder-only training. {way_forward}")
    if flag := next(filter(flags.has, ("--skip-train", "--eval-only")), None):
        raise InputError(f"it only evaluates, as it has {flag}. Remove that to check the training.")
    if _VISION_PROGRAM.search(program) or any(map(flags.has, _VISION_FLAGS)):
        if not call.given.seq_len:
            length = flags.peek("--decoder-seq-length") or ""
            raise InputError(
                "it trains a vision-language model, and meshplan does not price a vision tower. For the "
                f"decoder alone, pass its length: --seq-len {length[:9] if length.isdecimal() else 'N'}."
            )
        flags.accept("--decoder-seq-length")
        notes.append("Only the decoder is priced. The vision tower takes time and memory besides.")
