"""Load a value-head model from any of the common checkpoint layouts, and save it in ours."""
