"""Merging an adapter into its base model, a tensor or a block of rows at a time."""
