"""Helpers with no knowledge of kernels: arrays, threads, memory, files and compilation."""
