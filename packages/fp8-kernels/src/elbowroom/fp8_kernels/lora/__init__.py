"""Fused LoRA."""
