"""What only scripts and callbacks that were written for TRL need. The loop knows nothing of it."""
