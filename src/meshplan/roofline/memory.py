"""Parameters, and the bytes that a chip holds."""

from meshplan.roofline.expression import Symbol, ceil
from meshplan.roofline.symbols import DP, HBM, PP, TP, B, D, E, F, K, L, N

MLP_PARAMS = Symbol("mlp_params", "P_mlp", "parameters of the two matmuls", "", 2 * D * E * F * L)
PARAMS = Symbol(
    "params", "P", "parameters, roughly: gated experts and attention", "", 3 * D * E * F * L + 2.5 * D**2 * L
)
ACTIVE_PARAMS = Symbol(
    "active_params", "P_active", "parameters that one token meets", "", 3 * D * K * F * L + 2.5 * D**2 * L
)

HEADS = Symbol("heads", "H", "query heads")
KV_HEADS = Symbol("kv_heads", "H_kv", "key and value heads")
HEAD_DIM = Symbol("head_dim", "d", "width of a head")
VOCAB = Symbol("vocab", "V", "size of the vocabulary")
GATED_PARAMS = Symbol(
    "gated_params", "P_ffn", "parameters of gated feed-forward layers", "", 3 * L * D * E * F
)
ATTENTION_PARAMS = Symbol(
    "attention_params", "P_attn", "parameters of attention", "", 2 * D * HEAD_DIM * L * (HEADS + KV_HEADS)
)
VOCAB_PARAMS = Symbol(
    "vocab_params", "P_vocab", "parameters of an untied embedding and head", "", 2 * VOCAB * D
)
COUNTED_PARAMS = Symbol(
    "counted_params",
    "P_count",
    "parameters of a gated, untied model, but for its norms",
    "",
    GATED_PARAMS + ATTENTION_PARAMS + VOCAB_PARAMS,
)

BYTES_PER_PARAM = Symbol(
    "bytes_per_param",
    "c",
    "bytes per parameter: 10 for a bf16 weight and two fp32 Adam moments, 12 with a bf16 gradient, "
    "16 with an fp32 master copy, 18 with fp32 gradients",
)
WEIGHTS = Symbol("weight_bytes", "M_w", "all weights", "bytes", 2 * PARAMS)
OPTIMIZER = Symbol(
    "optimizer_bytes", "M_opt", "optimizer state and any gradients", "bytes", (BYTES_PER_PARAM - 2) * PARAMS
)
STATE = Symbol("state_bytes", "M_state", "weights and their training state", "bytes", WEIGHTS + OPTIMIZER)
ACTIVATIONS = Symbol(
    "activation_bytes", "A", "activations saved for the backward pass", "bytes", 2 * L * B * (D + 2 * K * F)
)
TOTAL = Symbol("total_bytes", "M", "all that a step holds", "bytes", STATE + ACTIVATIONS)
CLUSTER_HBM = Symbol("cluster_hbm", "HBM_all", "memory of all {chip}s", "bytes", N * HBM)

WEIGHTS_SHARD = Symbol("weight_shard", "M_w/DP", "one FSDP shard of the weights", "bytes", WEIGHTS / DP)
OPTIMIZER_SHARD = Symbol(
    "optimizer_shard", "M_opt/DP", "one shard of the optimizer state", "bytes", OPTIMIZER / DP
)
ACTIVATIONS_SHARD = Symbol("activation_shard", "A_DP", "one replica's activations", "bytes", ACTIVATIONS / DP)
DP_BYTES = Symbol("dp_bytes", "M_DP", "held by a {chip} under DP", "bytes", STATE + ACTIVATIONS_SHARD)
FSDP_BYTES = Symbol("fsdp_bytes", "M_FSDP", "held by a {chip} under FSDP", "bytes", TOTAL / DP)
MIXED_BYTES = Symbol("fsdp_tp_bytes", "M_mixed", "held by a {chip} under FSDP + TP", "bytes", TOTAL / N)
PIPELINED_STATE = Symbol(
    "pipelined_state_bytes", "M_3D", "state on a {chip} under FSDP, TP and PP", "bytes", STATE / (N * PP)
)
UNSHARDED_STATE = Symbol(
    "unsharded_state_bytes", "M_TP,PP", "state on a {chip} under DP, TP and PP", "bytes", STATE / (TP * PP)
)
DP_FITS = Symbol("dp_fits", "fits", "whether DP fits in memory", "flag", DP_BYTES <= HBM)
FSDP_FITS = Symbol("fsdp_fits", "fits", "whether FSDP fits in memory", "flag", FSDP_BYTES <= HBM)
MIXED_FITS = Symbol("fsdp_tp_fits", "fits", "whether FSDP + TP fits in memory", "flag", MIXED_BYTES <= HBM)
FEWEST_CHIPS = Symbol(
    "fewest_chips", "N_min", "fewest {chip}s that can hold the state", "", ceil(STATE / HBM)
)
DP_MAX_PARAMS = Symbol(
    "dp_max_params", "P_max", "largest model that plain DP can hold", "", HBM / BYTES_PER_PARAM
)
