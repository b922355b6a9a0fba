"""The `elbowroom-grpo` command."""
