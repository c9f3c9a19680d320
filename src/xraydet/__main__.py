"""`python -m xraydet`, which is also how torchrun starts an installed package."""

from xraydet.cli import main

if __name__ == "__main__":
    main()
