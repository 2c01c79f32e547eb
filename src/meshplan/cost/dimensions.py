"""A model reduced to the few numbers that set its cost, so that one table can hold different models."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from meshplan.cost.arrays import Column
from meshplan.spec.model import PASSES, Model
from meshplan.spec.module_names import BY_FAMILY
from meshplan.spec.tensors import AttentionCore, Part, Routing, Tensor

LAYER_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
_FP32_NORM_FAMILIES = ("gemma", "olmo2", "olmo3", "gpt_oss", "qwen3_5", "qwen3_next")
_ATTENTION_TARGETS = {"q_down": "q", "q": "q", "kv_down": "k", "kv": "v", "out": "o"}


@dataclass(frozen=True)
class Weight:
    """A weight matrix. Tensor parallelism splits its outputs if `column`, and its inputs if `row`."""

    outputs: Column = 1.0
    inputs: Column = 1.0
    column: Column = False
    row: Column = False
    routed: Column = False
    uses: Column = 1.0  # rows of the matmul's input for each token, such as top_k for an expert
    count: Column = 0.0  # how many such matrices the average part has


@dataclass(frozen=True)
class Adapter:
    """What LoRA would add to the average part for one target. Widths are summed over its matrices."""

    count: Column
    inputs: Column
    outputs: Column
    routed_width: Column  # inputs and outputs of all the routed experts' matrices
    # Hugging Face code keeps some targets in one matrix, which gets one adapter.
    merged_count: Column  # of this target's matrices, those that are part of another target's
    merged_inputs: Column
    stacked_width: Column  # PEFT gives the experts' gate and up one adapter of twice the rank


@dataclass(frozen=True)
class PartShape:
    """The average token mixer, dense MLP or MoE block: a part of a layer. Widths are elements per token."""

    per_layer: Column  # how many the average layer has
    weights: tuple[Weight, ...]
    adapters: tuple[Adapter, ...]  # one for each of LoRA's targets
    split_params: Column  # split by tp
    whole_params: Column  # replicated on every tp rank
    routed_params: Column  # of all the routed experts
    norms: Column  # how many norms are as wide as the residual stream
    wide_qk_norms: Column  # those of `norms` that are over the queries or the keys
    normed: Column  # width of the queries and keys, if they have norms of their own
    latent: Column  # outputs of matmuls that tp does not split, such as MLA's compressed vectors
    projected: Column  # outputs of column-split matmuls, and whatever else the part saves
    activated: Column  # inputs of row-split matmuls
    routed_projected: Column
    routed_activated: Column


@dataclass(frozen=True)
class Mixing:
    """What the average token mixer does per token besides its projections: attention proper, or a scan."""

    softmax_share: Column  # the share of the mixers that are softmax attention; the rest are scans
    heads: Column
    kv_heads: Column
    qk_dim: Column
    v_dim: Column
    keys: Column  # how many keys the average query attends to, after causal and window masks
    scan_flops: Column  # linear attention and state spaces


@dataclass(frozen=True)
class Dimensions:
    layers: Column
    leading_dense: Column  # dense layers that come before the first with experts
    cycle: Column  # layers after which the pattern of window, linear and full attention repeats
    mtp_layers: Column
    hidden: Column
    vocab: Column
    gated: Column  # the MLP has a gate, as in SwiGLU
    tied: Column  # the head shares the embedding's matrix
    scales_norms_in_fp32: Column  # in Hugging Face's code for the family
    caps_logits: Column
    mixer: PartShape
    dense: PartShape
    sparse: PartShape  # the MoE block
    mixing: Mixing
    experts: Column
    top_k: Column
    routed_width: Column
    input_params: Column  # besides the embedding
    output_params: Column  # besides the head
    matmul_flops: Column  # of a token's forward pass
    flops_per_token: Column
    unmasked_flops_per_token: Column

    @property
    def parts(self) -> tuple[PartShape, PartShape, PartShape]:
        return self.mixer, self.dense, self.sparse


def _normed(part: Part) -> int:
    core = part.core
    has_norms = any(tensor.name == "k_norm" for tensor in part.tensors)
    return (core.heads + core.kv_heads) * core.qk_dim if core and has_norms else 0


def _matrices_by_target(part: Part) -> Iterator[tuple[str, Tensor, int]]:
    """Each matrix that LoRA can adapt, with its outputs. A fused weight is several matrices to LoRA."""
    tensors = {tensor.name: tensor for tensor in part.tensors if tensor.role == "matmul"}
    for name, tensor in tensors.items():
        outputs, role = tensor.shape[0], name.rpartition(".")[2]
        if name == "qkv" and part.core:
            key = part.core.kv_heads * part.core.qk_dim
            shares_keys = outputs < part.core.heads * part.core.qk_dim + 2 * key
            yield "q", tensor, outputs if shares_keys else outputs - 2 * key
            yield from () if shares_keys else (("k", tensor, key), ("v", tensor, key))
        elif role == "up":
            width = tensors[name.removesuffix("up") + "down"].shape[-1]
            yield from (("up", tensor, width), *[("gate", tensor, width)] * (outputs > width))
        elif role == "down" or name in _ATTENTION_TARGETS:
            yield _ATTENTION_TARGETS.get(name, role), tensor, outputs


def _adapters(parts: Counter[Part], model: Model) -> tuple[Adapter, ...]:
    sums = {target: [0.0] * 7 for target in LAYER_TARGETS}
    merged_targets = {
        target for fused in BY_FAMILY.get(model.family or "", {}).values() for target in fused[1:]
    }
    for part, number in parts.items():
        for target, tensor, outputs in _matrices_by_target(part):
            inputs, plain = tensor.shape[-1], not tensor.experts
            merged = plain and target in merged_targets
            stacked = model.gated and target in ("gate", "up")
            added = (
                *(plain, plain * inputs, plain * outputs, tensor.experts * (inputs + outputs)),
                *(merged, merged * inputs, stacked * tensor.experts * outputs),
            )
            sums[target] = [
                old + new * number / parts.total() for old, new in zip(sums[target], added, strict=True)
            ]
    return tuple(Adapter(*values) for values in sums.values())


def _part_shape(parts: Counter[Part], model: Model) -> PartShape:
    total = max(parts.total(), 1)
    tensors = [(tensor, number / total) for part, number in parts.items() for tensor in part.tensors]

    def mean(value: Callable[[Tensor], float]) -> float:
        return sum(value(tensor) * weight for tensor, weight in tensors)

    def width(split: str, axis: int, *, routed: bool = False) -> float:
        wanted = ("matmul", split, routed)
        return mean(lambda t: t.shape[axis] * t.uses if (t.role, t.split, t.experts > 0) == wanted else 0)

    counts: dict[Weight, float] = {}
    for t, weight in tensors:
        if t.role == "matmul":
            rows = float(t.shape[0])
            columns = t.flops / (2 * t.uses * t.shape[0])
            shape = Weight(rows, columns, t.split == "column", t.split == "row", t.experts > 0, float(t.uses))
            counts[shape] = counts.get(shape, 0.0) + weight
    extra = sum(part.extra_saved * number for part, number in parts.items()) / total
    return PartShape(
        per_layer=parts.total() / model.layers,
        adapters=_adapters(parts, model),
        weights=tuple(replace(shape, count=count) for shape, count in counts.items()),
        split_params=mean(lambda t: t.params * (not t.experts and t.split != "replicated")),
        whole_params=mean(lambda t: t.params * (not t.experts and t.split == "replicated")),
        routed_params=mean(lambda t: t.params * (t.experts > 0)),
        norms=mean(lambda t: t.role == "norm" and t.shape == (model.hidden,)),
        wide_qk_norms=mean(lambda t: t.name in ("q_norm", "k_norm") and t.shape == (model.hidden,)),
        normed=sum(_normed(part) * number for part, number in parts.items()) / total,
        latent=width("replicated", 0),
        projected=width("column", 0) + extra,
        activated=width("row", -1),
        routed_projected=width("column", 0, routed=True),
        routed_activated=width("row", -1, routed=True),
    )


def _mixing(mixers: Counter[Part], seq_len: int) -> Mixing:
    total = max(mixers.total(), 1)
    softmax = {part: number for part, number in mixers.items() if part.core}
    core = (max(softmax, key=softmax.__getitem__).core if softmax else None) or AttentionCore(1, 1, 64, 64)
    flops = {part: part.mixing_flops(seq_len) * number for part, number in mixers.items()}
    softmax_flops = sum(flops[part] for part in softmax)
    per_key = 2 * core.heads * (core.qk_dim + core.v_dim) * max(sum(softmax.values()), 1)
    return Mixing(
        softmax_share=sum(softmax.values()) / total,
        heads=float(core.heads),
        kv_heads=float(core.kv_heads),
        qk_dim=float(core.qk_dim),
        v_dim=float(core.v_dim),
        keys=softmax_flops / per_key,
        scan_flops=max(sum(flops.values()) - softmax_flops, 0.0) / total,
    )


def _cycle(mixers: str) -> int:
    """The number of layers after which the mixers repeat, or 1 if they follow no pattern."""
    return next((size for size in range(1, len(mixers) // 2 + 1) if mixers[size:] == mixers[:-size]), 1)


@lru_cache(maxsize=4096)
def dimensions_of(model: Model, seq_len: int) -> Dimensions:
    """`seq_len` is how far attention reaches: a document's length, where documents are masked."""
    blocks = model.blocks
    mixers: Counter[Part] = Counter()
    feed_forwards: Counter[Part] = Counter()
    for block, layers in model.block_counts:
        for parts, part in ((mixers, block.mixer), (feed_forwards, block.feed_forward)):
            if part:
                parts[part] += layers
    sparse = Counter({part: number for part, number in feed_forwards.items() if part.routing})
    routing = next((part.routing for part in sparse), None) or Routing(1, 0, 0)
    first_sparse = next((i for i, block in enumerate(blocks) if block.feed_forward in sparse), 0)
    embedding = model.vocab * model.hidden
    return Dimensions(
        layers=float(model.layers),
        leading_dense=float(
            first_sparse if all(block.feed_forward for block in blocks[:first_sparse]) else 0
        ),
        cycle=float(_cycle(model.mixer_pattern)),
        mtp_layers=float(model.mtp_layers),
        hidden=float(model.hidden),
        vocab=float(model.vocab),
        gated=model.gated,
        tied=model.tied,
        scales_norms_in_fp32=(model.family or "").startswith(_FP32_NORM_FAMILIES),
        caps_logits=model.family in ("gemma2", "gemma4_text"),
        mixer=_part_shape(mixers, model),
        dense=_part_shape(feed_forwards - sparse, model),
        sparse=_part_shape(sparse, model),
        mixing=_mixing(mixers, seq_len),
        experts=float(routing.experts),
        top_k=float(routing.top_k),
        routed_width=float(routing.width),
        input_params=float(sum(tensor.params for tensor in model.input_tensors) - embedding),
        output_params=float(sum(t.params for t in (*model.output_tensors, *model.mtp_tensors)) - embedding),
        matmul_flops=model.flops_per_token(seq_len) / PASSES
        - sum(n * b.mixing_flops(seq_len) for b, n in model.block_counts),
        flops_per_token=float(model.flops_per_token(seq_len)),
        unmasked_flops_per_token=float(model.flops_per_token(seq_len, causal=False)),
    )


def aligned(models: list[Dimensions]) -> list[Dimensions]:
    """Pad each model's list of weights with empty ones, so that all models can be stacked in one table."""
    if len(models) == 1:
        return models
    longest = [max(len(model.parts[kind].weights) for model in models) for kind in range(3)]

    def padded(model: Dimensions) -> Dimensions:
        mixer, dense, sparse = (
            replace(part, weights=part.weights + (Weight(),) * (length - len(part.weights)))
            for part, length in zip(model.parts, longest, strict=True)
        )
        return replace(model, mixer=mixer, dense=dense, sparse=sparse)

    return [padded(model) for model in models]
