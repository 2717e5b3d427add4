"""Validation of benchmarks, judges and models: item checks, contamination search, ratings and the release gate."""
