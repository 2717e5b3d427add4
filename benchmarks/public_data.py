"""Where the data of docs/development.md is kept."""

import os
from pathlib import Path


def get_data_directory():
    return Path(os.environ["EVALCALLBACKS_DATA"])
