"""The same program as `xraydet calibrate`."""

import sys

if __name__ == "__main__":
    del sys.path[0]  # this folder, whose profile.py would hide Python's own
    from xraydet.cli import main

    main("calibrate")
