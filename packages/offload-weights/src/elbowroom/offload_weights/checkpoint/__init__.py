"""Loading a transformers model whose weights stay in its safetensors shards."""
