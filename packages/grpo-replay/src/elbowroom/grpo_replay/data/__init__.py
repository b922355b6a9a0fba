"""Reading prompts, validating them, and choosing the order in which a run takes them."""
