"""The release gate: checks the stored results of a run against thresholds."""
