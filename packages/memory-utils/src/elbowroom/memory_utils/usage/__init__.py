"""Measure how much memory is in use, and how much is left."""
