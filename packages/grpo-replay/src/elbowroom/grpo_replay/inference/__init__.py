"""Generating completions from token ids: in this process with a KV cache, or on a vLLM server."""
