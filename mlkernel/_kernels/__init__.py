"""Kernel evaluation: tiles, full matrices, the Gram operator and kernel expansions."""
