"""Checkpoints with random weights, in bf16, written a shard at a time."""

import json

SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
THIRTY_TWO_B = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
THIRTY_TWO_B |= {"num_key_value_heads": 8}
QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
QWEN3_1_7B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True}
_SMALL = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 12}
SMALL_SHAPES = {
    "qwen3": _SMALL | {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True},
    "gemma2": _SMALL | {"num_key_value_heads": 2, "head_dim": 128, "vocab_size": 64000},
    "gpt_neox": _SMALL | {"intermediate_size": 3072, "vocab_size": 50304},
    "mixtral": _SMALL | {"num_key_value_heads": 4, "intermediate_size": 1024, "num_hidden_layers": 4},
}
EOS = 2


def number_tokenizer():
    """Its words are the numbers below 32,000, and each is its own token id."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32000)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=str(EOS))


def write_random_model(folder, kind, shape):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, dtype="bfloat16", **{"vocab_size": 32000} | shape)
    config.save_pretrained(folder)
    number_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).named_parameters()}
    noise, places, shard = (torch.randn(max(map(torch.Size.numel, shapes.values())) + 999) / 100).bfloat16(), {}, {}
    for number, (name, size) in enumerate(shapes.items(), 1):
        shard[name] = noise[number : number + size.numel()].view(size) + (len(size) == 1 and "bias" not in name)
        if number == len(shapes) or sum(each.nbytes for each in shard.values()) > 2**30:
            save_file(shard, folder / f"{number}.safetensors")
            places, shard = places | dict.fromkeys(shard, f"{number}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
