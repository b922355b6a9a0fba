"""Prompts: reading them, checking them, and the order in which a run takes them."""
