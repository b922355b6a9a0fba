"""One forward pass of the policy: packing, attention, the output head and log-probabilities."""
