"""MiniMax M2 and M3."""

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes
from meshplan.readers.families.features import MTP, Experts, Mixers, Number, Numbers, Only
from meshplan.readers.families.layer_rules import Listed, always, listed_experts
from meshplan.readers.families.mixtures import LOCAL_EXPERTS

_SPARSE = "sparse_attention_config.sparse_"
_MIXERS = Listed(
    {"full_attention": "A", "indexed_attention": "S", "minimax_m3_sparse": "S"},
    Listed({0: "A", 1: "S"}, always("A"), f"{_SPARSE}attention_freq", spare=True),
)
_FEED_FORWARDS = listed_experts(Listed({0: "D", 1: "E"}, always("E"), "moe_layer_freq", spare=True))


def _mtp_modules(config: Config, draft: Draft) -> None:
    if config.flag("use_mtp"):
        draft["mtp_layers"] = config.count("num_mtp_modules", 1, least=0)


def _chosen_blocks(config: Config, draft: Draft) -> None:
    block = config.count((f"{_SPARSE}block_size", "index_block_size"), 128)
    draft["sparse"]["top_k"] = block * config.count((f"{_SPARSE}topk_blocks", "index_topk_blocks"), 16)


FAMILIES = {
    "minimax_m2": Family(
        Sizes(62, 3072, 1536, 48, 8, 128, 200064),
        "full_qk_norm",
        *(Only("use_qk_norm", True), Only("qk_norm_type", "per_layer"), Only("shared_intermediate_size", 0)),
        _mtp_modules,
        Experts(256, 8, count_key=LOCAL_EXPERTS),
    ),
    "minimax_m3_vl_text": Family(
        Sizes(60, 6144, 12288, 64, 4, 128, 200064),
        "head_qk_norm",
        *(Only("use_qk_norm", True), Only("qk_norm_type", "per_head"), Only("attention_output_gate", False)),
        MTP,
        Mixers(_MIXERS),
        Numbers(
            "sparse",
            heads=Number((f"{_SPARSE}num_index_heads", "index_n_heads"), 4),
            head_dim=Number((f"{_SPARSE}index_dim", "index_head_dim"), 128),
        ),
        _chosen_blocks,
        Experts(
            128,
            4,
            3072,
            layers=_FEED_FORWARDS,
            shared_width=3072,
            count_key=LOCAL_EXPERTS,
            width_key="intermediate_size",
            shared_key="shared_intermediate_size",
        ),
        names=Names(ffn="dense_intermediate_size"),
    ),
}
