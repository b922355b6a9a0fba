"""The CPU back end, compiled by numba."""
