"""Rollouts from a stock vLLM server, with the adapter loaded into it."""
