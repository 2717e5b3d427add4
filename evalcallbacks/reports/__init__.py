"""Reads stored results and external logs, and formats them for the terminal, HTML and loggers."""
