"""Whole models: which layers go to FP8, and what transformers is told."""
