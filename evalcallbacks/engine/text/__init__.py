"""Tokenization, detokenization and the text rules of generation: stop strings, reasoning blocks and token healing."""
