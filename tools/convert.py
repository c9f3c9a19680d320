"""The same program as `xraydet convert`."""

import sys

if __name__ == "__main__":
    del sys.path[0]  # This directory's profile.py would shadow the standard library's.
    from xraydet.cli import main

    main("convert")
