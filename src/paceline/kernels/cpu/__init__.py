"""The CPU back end: Numba kernels, recorded once and replayed each step."""
