"""Validation of X, y and sample_weight, and their conversion to numeric arrays."""
