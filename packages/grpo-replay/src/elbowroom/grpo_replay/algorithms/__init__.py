"""The mathematics of GRPO, as pure functions: advantages and policy losses."""
