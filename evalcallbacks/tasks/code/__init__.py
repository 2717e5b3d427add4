"""Execution of generated code against unit tests."""
