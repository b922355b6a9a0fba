"""A memory limit that raises an OOM error before the operating system would kill the process."""
