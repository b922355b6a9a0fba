"""Any training within a budget: for transformers' and TRL's trainers, and for a plain loop."""
