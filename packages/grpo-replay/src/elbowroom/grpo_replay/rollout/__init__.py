"""Collecting groups to train on: generate, score, compute advantages, replay."""
