"""Checkpoints of Qwen2.5's shapes, made from configs."""

import json
import math
from collections import defaultdict

# hidden_size, intermediate_size, layers, heads, key heads, vocabulary, and whether the head is tied.
_QWEN = {
    "toy": (64, 128, 2, 8, 2, 64, True),
    "0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "7B": (3584, 18944, 28, 28, 4, 152064, False),
    "8B": (4096, 12288, 36, 32, 8, 151936, False),
    "14B": (5120, 13824, 48, 40, 8, 152064, False),
    "32B": (5120, 27648, 64, 40, 8, 152064, False),
}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_NAMES += ("vocab_size", "tie_word_embeddings")
SHAPES = {name: dict(zip(_NAMES, sizes, strict=True)) for name, sizes in _QWEN.items()}
EOS = 2


def config_of(shape):
    from transformers import Qwen2Config

    return Qwen2Config(**shape, max_position_embeddings=2**17, eos_token_id=EOS, pad_token_id=EOS, dtype="bfloat16")


def write_tokenizer(folder, size):
    """Its words are the numbers below `size`, and each is its own token id."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=str(EOS))
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_hollow_model(folder, shape):
    """The weights are zeros in sparse files, so they take no disk."""
    import torch
    from transformers import AutoModelForCausalLM

    (config := config_of(shape)).save_pretrained(folder)
    write_tokenizer(folder, 9)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).named_parameters()
    # Each layer has its own shard, since the host refuses to map a file that is larger than its memory.
    shards = defaultdict(dict)
    for name, weight in weights:
        shards["-".join(name.split(".")[:3]) + ".safetensors"][name] = weight.shape
    for file, shapes in shards.items():
        _write_hollow_shard(folder / file, shapes)
    places = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _write_hollow_shard(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
