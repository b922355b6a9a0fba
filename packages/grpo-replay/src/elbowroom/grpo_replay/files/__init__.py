"""Locks and safe writes in `output_dir`, which several stages share."""
