"""Runs tasks on one set of weights and aggregates their scores."""
