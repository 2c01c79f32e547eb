"""Translate the options of forks, wrappers and older releases into current Megatron's."""

from collections.abc import Mapping

from meshplan.launch_files.options import Options, key_of

# Other names for an option of the same meaning, with where they come from.
_SYNONYMS = {
    "--model-parallel-size": "--tensor-model-parallel-size",  # Megatron-LM until 2020
    "--batch-size": "--micro-batch-size",
    "--encoder-num-layers": "--num-layers",
    "--encoder-seq-length": "--seq-length",
    "--expert-parallel-size": "--expert-model-parallel-size",
    "--virtual-pipeline-model-parallel-size": "--num-virtual-stages-per-pipeline-rank",  # ms-swift
    "--hybrid-override-pattern": "--hybrid-layer-pattern",
    "--pad-vocab-size-to": "--padded-vocab-size",  # BigScience
    "--tokenizer-name-or-path": "--tokenizer-model",
    "--patch-tokenizer-type": "--tokenizer-type",  # Pai-Megatron-Patch
    "--moe-topk": "--moe-router-topk",
    "--shared-moe-ffn-hidden-size": "--moe-shared-expert-intermediate-size",
    "--qk-nope-head-dim": "--qk-head-dim",
    "--qk-rope-head-dim": "--qk-pos-emb-head-dim",
    "--num-shared-experts": "--n-shared-experts",
    "--moe-first-k-dense-replace": "--first-k-dense-replace",
    "--moe-intermediate-size": "--moe-ffn-hidden-size",  # MindSpeed
    "--multi-head-latent-attention": "--multi-latent-attention",
    "--no-tie-embed-logits": "--untie-embeddings-and-output-weights",  # EPFL's Megatron-LLM
    "--use-llama2-rotary-position-embeddings": "--use-rotary-position-embeddings",
    "--use-mistral-rotary-position-embeddings": "--use-rotary-position-embeddings",
}
_KEY_VALUE_HEADS = ("--num-key-value-heads", "--num-attention-heads-kv", "--num-kv-heads")
# Keys of Megatron's configuration that are on by default, and the flag that turns each off.
_OFF_FLAGS = {
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_activation_fusion": "--no-bias-swiglu-fusion",
}
_NO_LEARNED_POSITIONS = ("--use-alibi-mask", "--use-alibi-position-embeddings", "--no-position-embedding")
_ABSENT = ("false", "none", "null")


class Translated(Options):
    """A copy of a file's options that may be rewritten. Marking one as modelled marks the original too."""

    def __init__(self, source: Options) -> None:
        super().__init__()
        self.absorb(source)
        self.source, self.unresolved = source, source.unresolved

    def accept(self, *names: str) -> None:
        super().accept(*names)
        self.source.accept(*names)

    def rename(self, old: str, new: str) -> None:
        if self.has(old):
            self.accept(old)
            self.values[key_of(new)] = self.values.pop(key_of(old))
            self.spellings[key_of(new)] = self.spelled(old)

    def fill(self, name: str, *values: object) -> None:
        """Set an option, unless the file does."""
        if not self.has(name):
            self.add(name, *map(str, values))


def with_valued_switches(options: Options, defaults: Mapping[str, object]) -> Translated:
    """For wrappers in which a switch takes true or false. `defaults` are the wrapper's own."""
    flags = Translated(options)
    for name, value in defaults.items():
        flags.fill(name, value)
    for name, off in _OFF_FLAGS.items():
        if flags.has(name) and not flags.truth(name):
            flags.fill(off)
    idle = [key for key, values in flags.values.items() if "".join(values[:1]).lower() in _ABSENT]
    flags.accept(*idle)
    flags.drop(idle)
    return flags


def with_current_names(flags: Translated) -> Translated:
    for old, new in _SYNONYMS.items():
        if old != "--batch-size" or not flags.has(new):
            flags.rename(old, new)
    for name in filter(flags.has, _KEY_VALUE_HEADS):
        flags.rename(name, "--num-query-groups")
        flags.fill("--group-query-attention")
    if flags.choice("--attention-head-type", {"multiquery": True, "multihead": False}):  # BigCode
        flags.fill("--group-query-attention")
    if flags.text("--glu-activation"):
        flags.fill("--quick-geglu")  # gated, without the narrower default width of --swiglu
    if flags.present("--use-rms-norm"):
        flags.fill("--normalization", "RMSNorm")
    flags.accept(*_NO_LEARNED_POSITIONS)
    if any(map(flags.present, _NO_LEARNED_POSITIONS)):
        flags.fill("--position-embedding-type", "none")
    if window := flags.whole("--sliding-window"):
        flags.fill("--window-size", f"{window - 1},0")
    if flags.peek("--optimizer") == "hybridadam":  # Pai-Megatron-Patch's offload, before Megatron had it
        flags.fill("--optimizer-cpu-offload")
        flags.add("--optimizer", "adam")
    return flags
