"""Inference in which every sequence gets the bits it would get alone."""

from isobatch import ops

__all__ = ["ops"]
