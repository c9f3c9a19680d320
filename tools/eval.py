"""The same program as `xraydet eval`."""

import sys

# This folder must not be searched for modules, since its profile.py would hide Python's own.
sys.path.pop(0)

from xraydet.cli import main

if __name__ == "__main__":
    main("eval")
