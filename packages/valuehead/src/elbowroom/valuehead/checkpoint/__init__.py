"""A value-head model's files, in each layout that users have."""
