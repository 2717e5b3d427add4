"""The framework-independent core of a run: the evaluation session, its schedule and the stopping policies."""
