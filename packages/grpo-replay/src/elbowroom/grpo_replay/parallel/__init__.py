"""Several processes, started by torchrun. Each knows every group, and does its share of the work on them."""
