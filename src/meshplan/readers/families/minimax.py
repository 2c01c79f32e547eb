"""MiniMax M2 and M3."""

from meshplan.readers.families.common import Sizes, decoder, mtp_layers, routed
from meshplan.readers.families.config import Config, Draft, Reader

_EXPERTS = ("num_experts", "num_local_experts")


def minimax_m2(config: Config) -> Draft:
    config.only("use_qk_norm", True)
    config.only("qk_norm_type", "per_layer")
    config.only("shared_intermediate_size", 0)
    draft = decoder(config, Sizes(62, 3072, 1536, 48, 8, 128, 200064), "full_qk_norm")
    if config.flag("use_mtp"):
        draft["mtp_layers"] = config.count("num_mtp_modules", 1, least=0)
    return routed(draft, config.count(_EXPERTS, 256), config.count("num_experts_per_tok", 8), draft["ffn"])


def minimax_m3(config: Config) -> Draft:
    config.only("use_qk_norm", True)
    config.only("qk_norm_type", "per_head")
    config.only("attention_output_gate", False)
    sizes = Sizes(60, 6144, 12288, 64, 4, 128, 200064)
    draft = decoder(config, sizes, "head_qk_norm", ffn="dense_intermediate_size")
    layers, sparse = draft["layers"], config.section("sparse_attention_config")
    kinds = {"full_attention": "A", "indexed_attention": "S", "minimax_m3_sparse": "S"}
    block = sparse.count("sparse_block_size", config.count("index_block_size", 128))
    draft |= {
        "mtp_layers": mtp_layers(config),
        "mixers": config.letters("layer_types", kinds, layers)
        or sparse.letters("sparse_attention_freq", {0: "A", 1: "S"}, layers, spare=True)
        or draft["mixers"],
        "sparse": {
            "heads": sparse.count("sparse_num_index_heads", config.count("index_n_heads", 4)),
            "head_dim": sparse.count("sparse_index_dim", config.count("index_head_dim", 128)),
            "top_k": block * sparse.count("sparse_topk_blocks", config.count("index_topk_blocks", 16)),
        },
    }
    return routed(
        draft,
        config.count(_EXPERTS, 128),
        config.count("num_experts_per_tok", 4),
        config.count("intermediate_size", 3072),
        config.count("shared_intermediate_size", 3072, least=0),
        config.letters("mlp_layer_types", {"dense": "D", "sparse": "E"}, layers)
        or config.letters("moe_layer_freq", {0: "D", 1: "E"}, layers, spare=True),
    )


READERS: dict[str, Reader] = {"minimax_m2": minimax_m2, "minimax_m3_vl_text": minimax_m3}
