"""Rollouts from vLLM, on a stock server or in this process."""
