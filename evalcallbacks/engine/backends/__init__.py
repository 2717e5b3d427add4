"""Backends, the alternative methods of running a model, and their selection by a parity check."""
