"""Kernel ridge regression: exact, or by the Nystrom approximation on landmarks."""
