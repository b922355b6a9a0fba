"""Rollouts of many turns: tools, environments, and the chat between them and the model."""
