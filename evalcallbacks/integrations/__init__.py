"""Adapters between the training core and training frameworks, one subpackage per framework."""
