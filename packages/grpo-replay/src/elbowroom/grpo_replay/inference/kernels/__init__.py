"""Compiled kernels for decode steps: numba on a CPU, and Triton on a GPU. Each is imported when it is first used."""
