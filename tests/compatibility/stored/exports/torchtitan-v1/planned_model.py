"""The model for torchtitan. The layout and the batch are options in launch.sh."""

from functools import partial

from torch import nn
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw, register_moe_load_balancing_hook
from torchtitan.components.quantization import Float8GroupedExpertsConverter, Float8LinearConverter
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.models import deepseek_v3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common import config_utils as parts
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.trainer import Trainer

MODEL = {
    "layers": 80,
    "hidden": 8192,
    "ffn": 28672,
    "heads": 64,
    "kv_heads": 8,
    "head_dim": 128,
    "vocab": 128256,
    "tied": False,
    "traits": [],
}
FLOAT8 = False

ROPE_THETA = 500_000.0
LEARNING_RATE = 3e-4
LONGEST_SEQUENCE = 2**24  # torchtitan cuts the rotary table down to training.seq_len

HIDDEN, MOE, MLA, TRAITS = MODEL["hidden"], MODEL.get("moe"), MODEL.get("mla"), MODEL.get("traits", [])
NORMAL = partial(nn.init.trunc_normal_, std=0.02)
LINEAR_INIT = {"weight": NORMAL, "bias": nn.init.zeros_}
NORM_INIT = {"weight": nn.init.ones_}


def _norm(width):
    return RMSNorm.Config(normalized_shape=width, param_init=NORM_INIT)


def _attention(layer):
    if MLA:
        return deepseek_v3.make_mla_attention_config(
            layer_id=layer,
            dim=HIDDEN,
            n_heads=MODEL["heads"],
            q_lora_rank=MLA["q_rank"],
            kv_lora_rank=MLA["kv_rank"],
            qk_nope_head_dim=MLA["nope_dim"],
            qk_rope_head_dim=MLA["rope_dim"],
            v_head_dim=MLA["v_dim"],
            attn_backend="flex",
            linear_init=LINEAR_INIT,
            norm_init=NORM_INIT,
            depth_init=lambda _: LINEAR_INIT,
            rope=ComplexRoPE.Config(dim=MLA["rope_dim"], max_seq_len=LONGEST_SEQUENCE, theta=ROPE_THETA),
        )
    attention = parts.make_gqa_config(
        dim=HIDDEN,
        n_heads=MODEL["heads"],
        n_kv_heads=MODEL["kv_heads"],
        head_dim=MODEL["head_dim"],
        fuse_qkv=True,
        qk_norm=_norm(MODEL["head_dim"]) if "head_qk_norm" in TRAITS else None,
        inner_attention=parts.get_attention_config("flex"),
        rope=CosSinRoPE.Config(dim=MODEL["head_dim"], max_seq_len=LONGEST_SEQUENCE, theta=ROPE_THETA),
        wqkv_param_init=LINEAR_INIT,
        wo_param_init=LINEAR_INIT,
    )
    attention.qkv_linear.wqkv.bias = "qkv_bias" in TRAITS
    return attention


def _feed_forward(width):
    return parts.make_ffn_config(
        dim=HIDDEN, hidden_dim=width, w1_param_init=LINEAR_INIT, w2w3_param_init=LINEAR_INIT
    )


def _experts():
    routing = {"dim": HIDDEN, "num_experts": MOE["experts"], "top_k": MOE["top_k"]}
    return parts.make_moe_config(
        num_experts=MOE["experts"],
        router=parts.make_router_config(**routing, gate_param_init=LINEAR_INIT, score_func="softmax"),
        routed_experts=parts.make_routed_experts_config(
            **routing,
            hidden_dim=MOE["expert_ffn"],
            param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), NORMAL),
            comm_backend="standard",
        ),
        shared_experts=_feed_forward(MOE["shared_ffn"]) if MOE["shared_ffn"] else None,
    )


def _block(layer):
    sparse = MOE and layer >= MOE["dense_layers"]
    kind = deepseek_v3.DeepSeekV3TransformerBlock if MLA else qwen3.Qwen3TransformerBlock
    return kind.Config(
        attention_norm=_norm(HIDDEN),
        attention=_attention(layer),
        ffn_norm=_norm(HIDDEN),
        feed_forward=None if sparse else _feed_forward(MODEL["ffn"]),
        moe=_experts() if sparse else None,
    )


def _decoder():
    layers, vocab = [_block(layer) for layer in range(MODEL["layers"])], MODEL["vocab"]
    table_init = {"weight": skip_param_init if MODEL["tied"] else NORMAL}
    decoder = (deepseek_v3.DeepSeekV3Model if MLA else qwen3.Qwen3Model).Config(
        dim=HIDDEN,
        vocab_size=vocab,
        enable_weight_tying=MODEL["tied"],
        tok_embeddings=Embedding.Config(num_embeddings=vocab, embedding_dim=HIDDEN, param_init=table_init),
        layers=layers,
        norm=_norm(HIDDEN),
        lm_head=Linear.Config(in_features=HIDDEN, out_features=vocab, param_init=LINEAR_INIT),
    )
    if depth := MODEL.get("mtp_layers"):
        decoder.mtp_layers = deepseek_v3._build_mtp_layers(layers[-1], dim=HIDDEN, num_mtp_layers=depth)
    if FLOAT8:
        linears = Float8LinearConverter.Config(
            filter_fqns=["lm_head", "router.gate"], model_compile_enabled=True
        )
        decoder = linears.build().convert(decoder)
        if MOE:
            decoder = Float8GroupedExpertsConverter.Config(model_compile_enabled=True).build().convert(decoder)
    return decoder


def planned():
    if MODEL.get("mtp_layers"):
        loss = deepseek_v3.MTPLoss.Config(global_vocab_size=MODEL["vocab"])
    else:
        loss = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=MODEL["vocab"]))
    return Trainer.Config(
        model_spec=ModelSpec(
            name="deepseek_v3" if MLA else "qwen3",
            flavor="planned",
            model=_decoder(),
            parallelize_fn=deepseek_v3.parallelize_deepseekv3 if MLA else qwen3.parallelize_qwen3,
            pipelining_fn=pipeline_llm,
            post_optimizer_build_fn=register_moe_load_balancing_hook if MOE else None,
            state_dict_adapter=None,
        ),
        loss=loss,
        optimizer=default_adamw(lr=LEARNING_RATE),
        dataloader=HuggingFaceTextDataLoader.Config(dataset="c4"),
    )
