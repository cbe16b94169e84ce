"""Saved models: a zip file of JSON and non-object arrays. Loading executes no code from it."""

from .archive import load, save

__all__ = ["load", "save"]
