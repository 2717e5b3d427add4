"""Benchmark tasks: each turns items into model requests, and model outputs into per-item scores."""
