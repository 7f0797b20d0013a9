"""The settings of a quantization_config that do not change what its tensors stand for.

Each records how the weights were calibrated, chooses another program's kernels, tells how to round
activations, or repeats what the tensors show.
"""

HARMLESS = {
    "gptq or awq": """
        quant_method method version meta provider autoround_version pack_dtype data_type scale_dtype
        sym zero_point desc_act static_groups act_group_aware lm_head mse
        modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize
        module_name_preceding_first_block to_quant_block_names quant_block_list
        model_name_or_path model_file_base_name tokenizer pad_token_id dataset batch_size
        damp_percent damp_auto_increment true_sequential model_seqlen cache_block_outputs
        amp iters lr minmax_lr nsamples n_samples seqlen train_bs gradient_accumulate_steps
        enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input
        low_gpu_mem_usage backend use_cuda_fp16 use_exllama disable_exllama exllama_config
        max_input_length do_fuse fuse_max_seq_len modules_to_fuse
    """,
    "fp8": """
        quant_method activation_scheme activation_scale_ub kv_cache_scheme scale_fmt dequantize
        ignored_layers modules_to_not_convert modules_to_convert provider autoround_version
    """,
    "compressed-tensors": """
        quant_method version quantization_status global_compression_ratio ignore kv_cache_scheme
        run_compressed provider autoround_version
    """,
    "mxfp4": "quant_method modules_to_not_convert dequantize",
    "a group": "targets input_activations output_activations",
    "weights": "actorder observer observer_kwargs scale_dtype zp_dtype",
}
