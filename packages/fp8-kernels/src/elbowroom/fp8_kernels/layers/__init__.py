"""Modules that hold FP8 weights."""
