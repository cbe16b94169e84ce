"""The CPU back end: NumPy arrays, BLAS, and loops compiled by numba."""
