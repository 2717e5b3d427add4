"""Plans generation requests, runs the decode loop and samples tokens."""
