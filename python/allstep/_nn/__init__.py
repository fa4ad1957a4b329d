"""Layers that see the global batch."""
