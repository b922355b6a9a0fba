"""Streaming: which weights stay, when the others come, and how a model gets to use them."""
