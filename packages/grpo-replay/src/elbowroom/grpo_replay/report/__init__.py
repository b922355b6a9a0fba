"""Reporting a run's metrics and completions to files, the terminal and trackers."""
