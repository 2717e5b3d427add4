"""Runs the tasks of lm-eval (EleutherAI's evaluation harness) on this package's engine."""
