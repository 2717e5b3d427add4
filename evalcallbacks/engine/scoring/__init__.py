"""Reduces the logits of planned batches to log-probabilities."""
