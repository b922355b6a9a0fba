"""A tiny random model of any architecture in the installed transformers, in the class that its checkpoints name."""

import inspect

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import modeling_auto

VOCABULARY = 320
MOST_WEIGHTS = 30_000_000
# Each value, with the names that configs have for it. A setting is changed only where a config has it.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width "
    "out_hidden_size output_hidden_size projection_dim text_hidden_size attention_hidden_size mamba_d_ssm "
    "projector_hidden_size vision_output_dim projector_input_dim projector_output_dim output_proj_dims "
    "mm_embed_dim input_embedding_size output_embedding_size pooler_hidden_size",
    96: "intermediate_size ffn_dim d_ff n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp "
    "dff dim_ff d_inner dense_intermediate_size prefix_dense_intermediate_size mlp_dim projection_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank global_head_dim expert_intermediate_size",
    16: "head_dim kv_channels dim_head d_head d_kv kv_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input mamba_d_head mamba_head_dim index_head_dim linear_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size laurel_rank "
    "sliding_window attention_chunk_size chunk_size mamba_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks num_attention_heads "
    "n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads "
    "index_n_heads swa_num_key_value_heads zero_expert_num",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts depth",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
EVERY_MODEL = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "is_decoder": True, "initializer_range": 0.1}
ROTARY = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {"rope_parameters": ROTARY | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}}
# What else a text model needs to be valid at this size, or to have its usual mix of layers.
SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
SETTINGS = {
    "bamba": {"mamba_n_heads": 8, "attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "ernie4_5_vl_moe_text": {
        "rope_parameters": ROTARY | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [32, 32],
    },
    "falcon_h1": {"mamba_n_heads": 4},
    "gemma3_text": SLIDING,
    "gemma4_text": SLIDING | {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granitemoehybrid": {"mamba_n_heads": 8, "layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"scale_emb": 1, "dim_model_base": 64},  # Or it would always sample one token.
    "moshi": {"sliding_window": 3000},  # Its published window is its whole context.
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": MROPE,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures():
    """Each model type, with its class's name. Where a type has two, checkpoints name the one with vision."""
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return dict(sorted(names.items()))


def tiny_config(model_type, **settings):
    """`settings` go to the text model."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_tiny_settings(config_class(), settings, is_text=True))


def tiny_model(model_type, **settings):
    config, model_class = tiny_config(model_type, **settings), getattr(transformers, architectures()[model_type])
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    return model_class(config).float().eval()


def byte_tokenizer():
    special = ["<pad>", "<|im_end|>", "<|im_start|>"]
    vocabulary = {token: index for index, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=special[0], eos_token=special[1], chat_template=template
    )


def store_tiny(model_type, folder, **settings):
    """Write a checkpoint with a tokenizer, and give its class."""
    (model := tiny_model(model_type, **settings)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return type(model)


def _tiny_settings(config, extra, is_text):
    has = vars(config).keys() | inspect.signature(type(config)).parameters.keys()
    settings = {
        name: size
        for size, names in SIZES.items()
        for name in names.split()
        if name in has and isinstance(vars(config).get(name, 0), int | None)
    }
    for name in [
        name for name in settings if name not in ("head_dim", "q_lora_rank") and vars(config).get(name, 0) is None
    ]:
        del settings[name]  # None switches a part off, or derives its size.
    text = config.get_text_config() if is_text else None
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            is_on_the_way = text is not None and (part is text or part.get_text_config() is text)
            settings[name] = _tiny_settings(part, extra, is_on_the_way) | {"model_type": part.model_type}
    if text is config:
        settings |= {name: value for name, value in EVERY_MODEL.items() if name in has}
        if "kv_lora_rank" in settings:  # Latent attention has no grouped heads, and derives their width.
            settings["num_key_value_heads"] = 4
            settings.pop("head_dim", None)
        if "mrope" in str(vars(config).get("ignore_keys_at_rope_validation", config.ignore_keys_at_rope_validation)):
            settings |= MROPE
    elif not is_text:
        settings |= {name: 1 for name in ("num_hidden_layers", "depth") if name in settings}
        settings |= {"vision_feature_layer": [0]} if isinstance(vars(config).get("vision_feature_layer"), list) else {}
    return settings | SETTINGS.get(config.model_type, {}) | (extra if text is config else {})
