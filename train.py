"""Train a small GPT and benchmark it during training: `python train.py [--config FILE] [overrides]`."""

import sys

from evalcallbacks.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
