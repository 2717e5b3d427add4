"""Search for benchmark items in training text."""
