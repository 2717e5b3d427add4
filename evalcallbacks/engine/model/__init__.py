"""Inspects a model and runs its forward passes, on one or several ranks, without changing its training state."""
