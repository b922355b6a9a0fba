"""Whole models: selecting layers, quantizing them in place, and saving them through transformers."""
