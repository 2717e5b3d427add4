"""Loading and validation of evaluation items and text corpora."""
