"""Transformers whose features approximate a kernel."""
