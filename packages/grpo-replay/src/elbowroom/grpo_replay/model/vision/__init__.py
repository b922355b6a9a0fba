"""Images in a prompt: running the vision tower once, and giving its features to the language model."""
