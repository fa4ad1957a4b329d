"""Checkpoints, and the state of Python objects in them."""
