"""Checkpoints from which a run resumes as if it had never stopped."""
