"""Loading, converting and inspecting checkpoints on disk."""
