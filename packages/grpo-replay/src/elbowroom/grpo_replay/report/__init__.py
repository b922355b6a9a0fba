"""What people see of a run: metrics, files, the terminal and trackers."""
