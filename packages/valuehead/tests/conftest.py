"""Tiny models of many architectures."""

import pytest
import torch
import transformers

from elbowroom.valuehead import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
PLAIN = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
LLAMA = PLAIN | {"intermediate_size": 24, "num_key_value_heads": 1}
SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
SCALED |= {"original_max_position_embeddings": 32}
SEQ2SEQ = {"d_model": 16, "decoder_start_token_id": 1}
ARCHITECTURES = {
    "bloom": PLAIN,
    "cohere": LLAMA,
    "dbrx": {"d_model": 16, "n_heads": 2, "n_layers": 3}
    | {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8}}
    | {"ffn_config": {"hidden_size": 16, "ffn_hidden_size": 16, "moe_num_experts": 2}},
    "falcon_mamba": {"hidden_size": 16, "num_hidden_layers": 3, "state_size": 4},
    "gemma": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8},
    "gpt2": PLAIN | {"n_positions": 32},
    "gpt_neox": PLAIN | {"intermediate_size": 24},
    "llama 3": LLAMA,
    "llama 3.1": LLAMA | {"rope_parameters": SCALED},
    "llama 3.2": LLAMA | {"rope_parameters": SCALED, "tie_word_embeddings": True},
    "mistral 0.1": LLAMA | {"sliding_window": 4},
    "mistral 0.2": LLAMA | {"sliding_window": None},
    "opt": PLAIN | {"ffn_dim": 24, "word_embed_proj_dim": 8, "max_position_embeddings": 32},
    "phi3": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma3": {"text_config": LLAMA | TOKENS | {"head_dim": 8}, "mm_tokens_per_image": 4}
    | {"vision_config": PLAIN | {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}},
    "t5": SEQ2SEQ | {"d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2},
    "bart": SEQ2SEQ
    | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 3), ("ffn_dim", 24))}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_position_embeddings": 32},
}


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "hub: downloads a model")


class Architecture:
    def __init__(self, name):
        self.name, self.is_seq2seq = name, name in ("t5", "bart")
        self.wrapper = AutoModelForSeq2SeqLMWithValueHead if self.is_seq2seq else AutoModelForCausalLMWithValueHead
        ids = torch.arange(2, 14).view(2, 6)
        self.inputs = {"input_ids": ids} | ({"decoder_input_ids": ids + 1} if self.is_seq2seq else {})

    def backbone(self, **options):
        torch.manual_seed(0)
        options = TOKENS | ARCHITECTURES[self.name] | options
        config = transformers.AutoConfig.for_model(self.name.split()[0], **options)
        return self.wrapper.transformers_parent_class.from_config(config).eval()

    def model(self, **options):
        return self.wrapper.from_pretrained(self.backbone(), **options)


@pytest.fixture(params=ARCHITECTURES)
def arch(request):
    return Architecture(request.param)


@pytest.fixture
def architecture():
    return Architecture


@pytest.fixture
def llama():
    return Architecture("llama 3")


@pytest.fixture
def same():
    return lambda got, expected: torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.fixture
def lora():
    peft = pytest.importorskip("peft")
    options = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, "lora_dropout": 0.2}
    return lambda task="CAUSAL_LM": peft.LoraConfig(task_type=task, **options)
