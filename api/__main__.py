"""`python -m tracetune` is the same as `tracetune`."""

from tracetune.cli import main

if __name__ == "__main__":
    main()
