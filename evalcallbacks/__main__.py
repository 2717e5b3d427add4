"""The entry point for `python -m evalcallbacks`."""

import sys

from evalcallbacks.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
