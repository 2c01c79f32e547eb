"""The model for torchtitan, and the switches that have no option. The rest is in launch.sh."""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count

import torch
from torch import nn
from torch.distributed.tensor.experimental._attention import set_rotate_method
from torch.nn.attention import SDPBackend
from torchtitan.components import loss, quantization
from torchtitan.components.optimizer import default_adamw, register_moe_load_balancing_hook
from torchtitan.distributed.activation_checkpoint import FullAC
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.models import common, deepseek_v3
from torchtitan.models.common import attention, decoder_sharding
from torchtitan.models.common import config_utils as parts
from torchtitan.models.common.decoder import TransformerBlock
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.deepseek_v3 import mtp
from torchtitan.models.utils import get_moe_model_nparams_and_flops
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.trainer import Trainer
from torchtitan.models.qwen3.sharding import _set_qwen3_layer_sharding as _shard_block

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
    "mixers": "A",
    "feed_forwards": "D",
}
RECIPE = {
    "attention": "cudnn",
    "document_len": None,
    "quantization": "float8",
    "chunked_loss": False,
    "recompute_layers": None,
    "cp_rotate_method": "allgather",
    "comm_backend": "standard",
    "non_blocking_capacity_factor": None,
}

ROPE_THETA = 500_000.0
LEARNING_RATE = 3e-4
LONGEST_SEQUENCE = 2**24  # torchtitan cuts the rotary table down to training.seq_len

HIDDEN, MOE, TRAITS = MODEL["hidden"], MODEL.get("moe"), MODEL.get("traits", [])
# A letter for each layer. A: attention, W: attention in a window, L: linear attention. D: dense, E: experts.
MIXERS, FEED_FORWARDS = (MODEL[key] * MODEL["layers"] for key in ("mixers", "feed_forwards"))
NORMAL = partial(nn.init.trunc_normal_, std=0.02)
LINEAR_INIT = {"weight": NORMAL, "bias": nn.init.zeros_}
NORM_INIT = {"weight": nn.init.ones_}


def _norm(width):
    return common.RMSNorm.Config(normalized_shape=width, param_init=NORM_INIT)


def _linear(inputs, outputs):
    return common.Linear.Config(in_features=inputs, out_features=outputs, param_init=LINEAR_INIT)


def _rope(width, kind=common.CosSinRoPE):
    return kind.Config(dim=width, max_seq_len=LONGEST_SEQUENCE, theta=ROPE_THETA)


def _kernel():
    if RECIPE["attention"].startswith("flex"):
        return parts.get_attention_config(RECIPE["attention"])
    attention.ScaledDotProductAttention.sdpa_backends = {
        "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
        "flash": [SDPBackend.FLASH_ATTENTION],
        "math": [SDPBackend.MATH],
    }[RECIPE["attention"]]
    return attention.ScaledDotProductAttention.Config()


class NormOverHeads(common.RMSNorm):
    @dataclass(kw_only=True, slots=True)
    class Config(common.RMSNorm.Config):
        pass

    def forward(self, input):
        return super().forward(input.flatten(2)).view_as(input)


class Attention(attention.GQAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(attention.GQAttention.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        if "full_qk_norm" in TRAITS:
            self.q_norm, self.k_norm = (
                NormOverHeads.Config(normalized_shape=heads * self.head_dim, param_init=NORM_INIT).build()
                for heads in (self.n_heads, self.n_kv_heads)
            )


def _attention(layer):
    stock = parts.make_gqa_config(
        dim=HIDDEN,
        n_heads=MODEL["heads"],
        n_kv_heads=MODEL["kv_heads"],
        head_dim=MODEL["head_dim"],
        fuse_qkv=True,
        qk_norm=_norm(MODEL["head_dim"]) if "head_qk_norm" in TRAITS else None,
        inner_attention=_kernel(),
        rope=_rope(MODEL["head_dim"]),
        wqkv_param_init=LINEAR_INIT,
        wo_param_init=LINEAR_INIT,
    )
    stock.qkv_linear.wqkv.bias = "qkv_bias" in TRAITS
    return Attention.Config(**{each.name: getattr(stock, each.name) for each in fields(stock)})


def _feed_forward(width):
    return parts.make_ffn_config(
        dim=HIDDEN, hidden_dim=width, w1_param_init=LINEAR_INIT, w2w3_param_init=LINEAR_INIT
    )


def _experts(layer):
    routing = {"dim": HIDDEN, "num_experts": MOE["experts"], "top_k": MOE["top_k"]}
    routed = parts.make_routed_experts_config(
        **routing,
        hidden_dim=MOE["expert_ffn"],
        param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), NORMAL),
        comm_backend=RECIPE["comm_backend"],
        non_blocking_capacity_factor=RECIPE["non_blocking_capacity_factor"],
    )
    if "expert_bias" in TRAITS:
        routed.inner_experts = _biased_experts(layer)
    shared = _feed_forward(MOE["shared_ffn"]) if MOE["shared_ffn"] else None
    if "shared_expert_gate" in TRAITS:
        shared = common.SigmoidGatedFeedForward.Config(
            w1=shared.w1, w2=shared.w2, w3=shared.w3, gate=_linear(HIDDEN, 1)
        )
    router = parts.make_router_config(
        **routing, gate_param_init=LINEAR_INIT, score_func="softmax", bias="router_bias" in TRAITS
    )
    return parts.make_moe_config(
        num_experts=MOE["experts"], router=router, routed_experts=routed, shared_experts=shared
    )


def _mask_of(mixer, masks):
    return masks[mixer] if isinstance(masks, dict) else masks


class Block(TransformerBlock):
    @dataclass(kw_only=True, slots=True)
    class Config(TransformerBlock.Config):
        mixer: str
        delta_net: object = None
        post_norm: object = None

    def __init__(self, config):
        super().__init__()
        self.mixer, self.moe_enabled = config.mixer, config.moe is not None
        self.attention = (config.attention or config.delta_net).build()
        self.add_module("moe" if self.moe_enabled else "feed_forward", (config.moe or config.feed_forward).build())
        self.attention_norm, self.ffn_norm = config.attention_norm.build(), config.ffn_norm.build()
        post_norm = config.post_norm or common.Identity.Config()
        self.attention_post_norm, self.ffn_post_norm = post_norm.build(), post_norm.build()

    def forward(self, x, attention_masks, positions=None):
        mask = _mask_of(self.mixer, attention_masks)
        context = (mask,) if self.mixer == "L" else (mask, positions)
        x = x + self.attention_post_norm(self.attention(self.attention_norm(x), *context))
        feed_forward = self.moe if self.moe_enabled else self.feed_forward
        return x + self.ffn_post_norm(feed_forward(self.ffn_norm(x)))


def _block(layer):
    linear, sparse = MIXERS[layer] == "L", FEED_FORWARDS[layer] == "E"
    return Block.Config(
        mixer=MIXERS[layer],
        attention_norm=_norm(HIDDEN),
        attention=None if linear else _attention(layer),
        delta_net=_delta_net(layer) if linear else None,
        ffn_norm=_norm(HIDDEN),
        feed_forward=None if sparse else _feed_forward(MODEL["ffn"]),
        moe=_experts(layer) if sparse else None,
        post_norm=_norm(HIDDEN) if "post_norms" in TRAITS else None,
    )


class Decoder(mtp.MTPDecoder):
    @dataclass(kw_only=True, slots=True)
    class Config(mtp.MTPDecoder.Config):
        def update_from_config(self, *, config, **kwargs):
            mtp.MTPDecoder.Config.update_from_config(self, config=config, **kwargs)
            if MODEL.get("window", LONGEST_SEQUENCE) < config.training.seq_len and "flex" not in RECIPE["attention"]:
                raise ValueError('The sequence is longer than the window. Set "attention" to "flex" in RECIPE.')
            sp, ep = config.parallelism.enable_sequence_parallel, config.parallelism.expert_parallel_degree > 1
            decoder_sharding.set_decoder_sharding_config(self, enable_sp=sp)
            for block in self.layers + self.mtp_layers:
                _shard_block(block, enable_sp=sp, enable_ep=ep)
                if getattr(block, "post_norm", None):
                    block.post_norm.sharding_config = decoder_sharding.norm_config(enable_sp=sp)
            if "mla" in MODEL:
                deepseek_v3.sharding._set_deepseek_v3_mtp_sharding(self, enable_sp=sp, enable_ep=ep)

        def get_nparams_and_flops(self, model, seq_len):
            mla = MODEL.get("mla")
            widths = mla["nope_dim"] + mla["rope_dim"] + mla["v_dim"] if mla else 2 * MODEL["head_dim"]
            return get_moe_model_nparams_and_flops(self, model, MODEL["heads"], widths, seq_len)

    def __init__(self, config):
        super().__init__(config)
        for block in self.mtp_layers or ():
            block.attention.register_forward_pre_hook(lambda _, args: (args[0], _mask_of("A", args[1]), args[2]))

    def get_attention_masks(self, positions):
        """For FlexAttention. Where layers differ, there is a mask for each letter of MIXERS."""
        whole = super().get_attention_masks(positions)
        if "L" in MIXERS:
            starts = attention.create_varlen_metadata_for_document(positions, include_host_offsets=True)
            return {"A": whole, "L": starts}
        if "W" not in MIXERS:
            return whole
        chunked = "chunked_window" in TRAITS
        window = attention.get_fixed_block_mask_mod if chunked else attention.get_sliding_window_mask_mod
        limits = [
            attention.get_causal_mask_mod(),
            attention.get_efficient_causal_mask_mod_for_packed_document(positions),
            window(MODEL["window"]),
        ]
        return {"A": whole, "W": self._create_flex_attention_mask(positions, self.config.first_attention, limits)}

    def forward(self, tokens, positions=None, attention_masks=None):
        if not (self.mtp_layers and self._skip_lm_head):
            return super().forward(tokens, positions, attention_masks)
        # The chunked loss applies the head itself, to the output of each depth.
        head, self.lm_head, self._skip_lm_head = self.lm_head, None, False
        outputs = super().forward(tokens, positions, attention_masks)
        self.lm_head, self._skip_lm_head = head, True
        return outputs


def _decoder():
    layers, vocab = [_block(layer) for layer in range(MODEL["layers"])], MODEL["vocab"]
    table_init = {"weight": skip_param_init if MODEL["tied"] else NORMAL}
    depth, last_attention = MODEL.get("mtp_layers", 0), [each for each in layers if each.attention][-1]
    return Decoder.Config(
        dim=HIDDEN,
        vocab_size=vocab,
        enable_weight_tying=MODEL["tied"],
        tok_embeddings=common.Embedding.Config(num_embeddings=vocab, embedding_dim=HIDDEN, param_init=table_init),
        layers=layers,
        mtp_layers=deepseek_v3._build_mtp_layers(last_attention, dim=HIDDEN, num_mtp_layers=depth),
        norm=_norm(HIDDEN),
        lm_head=_linear(HIDDEN, vocab),
    )


def _quantised(decoder):
    """The head, the router and the narrowest projections stay in bf16."""
    wide = ["attention.w", "qkv_linear", "in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "out_proj"]
    wide += ["feed_forward", "shared_experts.w"]
    converters = {
        None: [],
        "float8": [
            quantization.Float8LinearConverter.Config(filter_fqns=["lm_head", "router.gate"]),
            quantization.Float8GroupedExpertsConverter.Config(),
        ],
        "mxfp8": [
            quantization.MXFP8LinearConverter.Config(fqns=wide),
            quantization.MXFP8GroupedExpertsConverter.Config(pad_multiple=128),
        ],
        "nvfp4": [quantization.NVFP4LinearConverter.Config(fqns=wide)],
    }[RECIPE["quantization"]]
    for converter in converters[: 2 if MOE else 1]:
        decoder = replace(converter, model_compile_enabled=True).build().convert(decoder)
    return decoder


class ChunkedLossOfEachDepth(loss.ChunkedLossWrapper):
    """For multi-token prediction, weighted as in torchtitan's MTPLoss."""

    @dataclass(kw_only=True, slots=True)
    class Config(loss.ChunkedLossWrapper.Config):
        mtp_scale: float = 0.3

    def __init__(self, config, **kwargs):
        super().__init__(config, **kwargs)
        self.mtp_scale = config.mtp_scale

    def __call__(self, outputs, labels, global_valid_tokens, *, positions):
        total, _ = super().__call__(outputs[0], labels, global_valid_tokens)
        divisor = global_valid_tokens * (len(outputs) - 1) / self.mtp_scale
        for depth, output in enumerate(outputs[1:], 1):
            ahead = mtp.roll_mtp_sequence(labels, shift=depth, fill_value=loss.IGNORE_INDEX, positions=positions)
            total = total + super().__call__(output, ahead, divisor)[0]
        return total, {}


def _loss():
    predicts_ahead, vocab = MODEL.get("mtp_layers"), {"global_vocab_size": MODEL["vocab"]}
    if not RECIPE["chunked_loss"]:
        return (mtp.MTPLoss if predicts_ahead else loss.CrossEntropyLoss).Config(**vocab)
    chunked = ChunkedLossOfEachDepth if predicts_ahead else loss.ChunkedLossWrapper
    return chunked.Config(loss_fn=loss.CrossEntropyLoss.Config(**vocab))


class FirstLayersAC(FullAC):
    """Recomputes the first layers of this process, counted over all its pipeline chunks."""

    @dataclass(kw_only=True, slots=True)
    class Config(FullAC.Config):
        pass

    seen = count()

    def _wrap_block(self, module, **kwargs):
        return super()._wrap_block(module, **kwargs) if next(self.seen) < RECIPE["recompute_layers"] else module


def _parallelize(model, *, ac_config, **settings):
    if RECIPE["recompute_layers"] and isinstance(ac_config, FullAC.Config):
        ac_config = FirstLayersAC.Config()
    return deepseek_v3.parallelize_deepseekv3(model, ac_config=ac_config, **settings)


class UnbrokenSequences(HuggingFaceTextDataLoader):
    """torchtitan masks documents from one another where positions restart. Here they never do."""

    @dataclass(kw_only=True, slots=True)
    class Config(HuggingFaceTextDataLoader.Config):
        pass

    def __iter__(self):
        for inputs, labels in super().__iter__():
            yield inputs | {"positions": torch.arange(labels.shape[1]).repeat(len(labels), 1)}, labels


def planned():
    set_rotate_method(RECIPE["cp_rotate_method"])
    torch._dynamo.config.recompile_limit = 32  # each kind of block is compiled more than once
    loader = HuggingFaceTextDataLoader if RECIPE["document_len"] else UnbrokenSequences
    return Trainer.Config(
        model_spec=ModelSpec(
            name="planned",
            flavor="planned",
            model=_quantised(_decoder()),
            parallelize_fn=_parallelize,
            pipelining_fn=pipeline_llm,
            post_optimizer_build_fn=register_moe_load_balancing_hook if MOE else None,
            state_dict_adapter=None,
        ),
        loss=_loss(),
        optimizer=default_adamw(lr=LEARNING_RATE),
        dataloader=loader.Config(dataset="c4"),
    )
