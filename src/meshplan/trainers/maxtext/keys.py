"""The keys of MaxText's configs/base.yml that are not modelled, grouped by their effect on time and memory.

A * stands for any text. A key that acts only when another key is on counts as harmless itself.
"""

from meshplan.launch_files.options import Settings, any_of
from meshplan.trainers.maxtext.tuning import ATTENTION_TILES, STOCK_TILE

BATCH, ACCUMULATION = "per_device_batch_size", "gradient_accumulation_steps"
MICROBATCHES, STAGE_LAYERS = "num_pipeline_microbatches", "num_layers_per_pipeline_stage"
REPEATS = "num_pipeline_repeats"


HARMLESS = any_of(
    # The run and its files.
    "base_config base_output_directory run_name steps hardware override_model_config jax_* skip_jax_* *_seed",
    "load_* save_* *checkpoint* mtc_* elastic_* compiled_trainstep_file compile_topology* internal_compile*",
    "lora_input_adapters_path write_estimator_result enable_orbax_v1 *_before_run_start abort_on_*",
    "warmup_programs_in_init enable_single_replica_ckpt_restoring sharding_tolerance check_vma",
    "subslice_shape",
    # Data.
    "dataset_* hf_* grain_* tokeniz* train_* mmap_* blend_* olmo_* *chat_template* add_bos add_eos num_epoch",
    "use_truncation max_corpus_chars default_prompt use_stream_chunking generate_padding_* eod_mask_loss",
    "reuse_example_batch enable_data_shuffling expansion_factor_real_data colocated_python_* use_sft sft_*",
    "reset_attention_mask packing_max_* max_segments_per_seq per_device_batch_size_* global_rampup_samples",
    # Logs, profiles and evaluation.
    "log_* *metric* gcs_* *profil* xprof_* tpu_num_* upload_* dump_* *goodput* monitor_* managed_* *mllog*",
    "*wandb* *tensorboard* heartbeat_* step_deviation_* prometheus_port debug_sharding eval_* *_for_eval",
    "target_eval_loss moe_log_max_load_ratio mtp_eval_target_module",
    # Numbers that are trained with, but cost the same at any value.
    "learning_rate* lr_* wsd_* warmup_steps* adam_* adamw_mask muon_beta muon_weight_decay",
    "muon_consistent_rms muon_include_routers gradient_clipping_threshold skip_step_interval",
    "skip_step_scaling_factor *rope_* normaliz* *max_position_embeddings beta_* mscale partial_rotary_factor",
    "dense_init_scale enable_dropout *_soft_cap z_loss_multiplier mlp_activations_limit temperature_tuning",
    "*_norm_with_scale qk_clip_threshold routed_s* routed_bias* norm_topk_prob n_routing_groups",
    "topk_routing_group *_calibration_method mtp_loss_scaling_factor moe_use_megatron_seq_aux_loss",
    "use_qk_norm_in_gdn use_qwix_quantization use_untrainable_positional_embedding",
    "enable_padding_causal_mask constant_bound_config",
    # Inference and reinforcement learning.
    "*prefill* decode_* inference_* vllm_* rollout_* prefix_caching_* enable_prefix_caching kv_quant_*",
    "prompt quantize_kvcache ar_cache_axis_order autoregressive_decode_assert generate_slice",
    "enable_model_warmup enable_llm_inference_pool multi_sampling return_log_prob reshape_q",
    "mla_naive_kvcache use_mla_absorbed_mqa use_ragged_attention ragged_block_size use_weight_converter",
    "kv_tp_size moe_mlp_tp_size weight_sync_debug use_raiden_ffi model_call_mode return_routed_experts",
    # The settings of features that another key switches on.
    "*_for_vit *_for_audio vision_* image_* video_* audio_* freeze_*_encoder_params dtype_mm",
    "use_audio_in_video max_num_images_per_example use_mrope position_id_per_seconds block_diffusion_*",
    "causal_block_size moba_* diloco_* *_diloco_fragments enable_streaming_diloco use_sequential_layers",
    "*communication_overlapping_* distill_* engram_* indexer_* gdn_* mhc_pallas_* *_mhc_*",
    "sinkhorn_iterations weight_sparsity_*_step te_ep_* te_gmm_* batch_split_factor *_sparse_core_id",
    "dcn_bandwidth_* o_lora_rank o_groups csa_* *_csa_* q_lora_rank kv_lora_rank qk_*_head_dim v_head_dim",
    "sliding_window_size chunk_attn_window_size base_moe_mlp_dim num_experts_per_tok nope_layer_interval",
    "interleave_moe_layer_step first_num_hash_layers retry_dropless_first_steps",
    "first_phase_ragged_buffer_factor ulysses_context_sharding quantize_router_proj",
)
SPEED_ONLY = any_of(
    "sa_* local_sa_* *use_splash_scheduler use_tokamax_* use_jax_splash force_q_layout dq_reduction_steps",
    "use_max_logit_estimate *cost_estimate* experimental_sa_* ring_scan_unroll",
    "context_parallel_reorder_strategy wi_tile_* wo_tile_* megablox use_gmm_v2* merge_gating_gmm",
    "use_custom_sort_vjp router_topk_matmul_vjp use_ragged_sort use_gather_mosaic_kernel",
    "ragged_gather_*fallback moe_pin_* moe_topk_before_ep_all_gather *_two_stage_all_gather",
    "defer_small_all_reduces moe_quantize_* shard_exp_on_fsdp shard_embed_moe_on_fsdp use_2d_fsdp_sharding",
    "custom_mesh optimize_mesh_for_tpu_v6e shardy shard_mode remove_size_one_* fused_* use_iota_embed",
    "matmul_precision compile_xla_flags max_inflight_computations enable_single_controller param_scan_axis",
    "compute_axis_order te_comm_gemm_overlap use_sliced_mla_proj use_batch_split_schedule quantization*",
    "quantize_mtp quantize_logits_proj replicate_quant_scale use_manual_quantization quant_cfg_path",
    "unquantized_modules weight_block_size muon_type muon_use_all_to_all enable_rampup_batch_size",
    "max_checkify float32_gate_logits float32_weight_sum mtp_reuse_input_embedding moe_chunk_barrier",
)
SAVES_MEMORY = any_of(
    "mu_dtype ragged_buffer_factor num_moe_*_chunks moe_use_direct_token_gather mla_qk_head_chunk_size",
    "trainable_parameters_mask lora.* cast_logits_to_fp32 set_remat_policy_on_layers_per_stage",
)
COSTS_MEMORY = any_of(
    "remat_policy",
    "use_multimodal use_audio dropout_rate activations_in_float32 logits_dot_in_fp32 float32_qk_product",
    "float32_logits vocab_tiling_ag_once pipeline_fsdp_ag_per_repeat pipeline_delay_activation_forwarding",
    "enable_diloco skip_step_on_spikes use_qk_clip moe_dropless_fallback",
    "set_remat_policy_on_pipeline_iterations",
)
# The rest could move memory either way, or build another model: scan_layers, logical_axis_rules and the like.

OFF = ("false", "", "0", "0.0", "-1", "-1.0", "none", "null", "[]", "{}")
# The defaults of the keys that are not harmless, where they are not one of OFF.
STOCK: Settings = {
    **dict.fromkeys(ATTENTION_TILES, STOCK_TILE),
    **{f"sa_{name}_layout": "HEAD_DIM_MINOR" for name in "qkv"},
    **{
        f"{matmul}_tile_{step}_{axis}": size
        for matmul in ("wi", "wo")
        for step in ("fwd", "dlhs", "drhs")
        for axis, size in (("batch_seq", 512), ("embed_dim", 1024), ("mlp_dim", 1024))
    },
    **dict.fromkeys(("sa_fuse_reciprocal", "sa_use_base2_exp", "megablox", "use_custom_sort_vjp"), True),
    **dict.fromkeys(
        ("scan_layers", "scan_pipeline_iterations", "set_remat_policy_on_pipeline_iterations"), True
    ),
    **dict.fromkeys(("shardy", "remove_size_one_mesh_axis_from_type", "cast_logits_to_fp32"), True),
    **dict.fromkeys(("num_experts", "num_moe_token_chunks", "mhc_expansion_rate", "param_scan_axis"), 1),
    **dict.fromkeys(("ring_scan_unroll", "inhomogeneous_layer_cycle_interval"), 1),
    **{
        f"{network}_{axis}_parallelism": 1
        for network in ("ici", "dcn")
        for axis in ("diloco", "autoregressive", "context_autoregressive")
    },
    "float32_weight_sum": True,
    "attention_type": "global",
    "compute_axis_order": "0,1,2,3",
    "context_parallel_reorder_strategy": "auto",
    "context_sharding": "context",
    "matmul_precision": "default",
    "max_inflight_computations": 2,
    "muon_type": "optax_muon",
    "shard_mode": "auto",
    "te_comm_gemm_overlap": "disabled",
    "training_objective": "causal_lm",
}
# Long tables, which every whole copy of base.yml repeats.
MESH_TABLES = ("mesh_axes", "logical_axis_rules", "data_sharding", "input_data_sharding_logical_axes")
