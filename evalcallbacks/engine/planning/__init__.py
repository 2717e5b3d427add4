"""Turns tokenized requests into prefix trees and batches, on the host."""
