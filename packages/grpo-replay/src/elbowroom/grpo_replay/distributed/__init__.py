"""Training on several ranks under torchrun: collectives, data parallelism and FSDP2."""
