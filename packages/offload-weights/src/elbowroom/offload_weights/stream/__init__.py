"""Streaming: which weights stay resident, when the others are loaded, and how a model's operations use them."""
