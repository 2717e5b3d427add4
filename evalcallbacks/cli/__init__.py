"""The command-line interface: argument parsing and output, with one module per command."""
