"""Python runs this as it starts, because the launcher puts this folder on PYTHONPATH."""

from simulated_cuda.imports import install

install()
