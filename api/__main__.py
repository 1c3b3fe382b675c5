"""`python -m tracetune` is the same as `tracetune`."""

from tracetune.cli import main

if __name__ == "__main__":
    try:
        main()
    finally:
        # Under -m, CPython exits by SIGINT if a Ctrl-C ever passed through exec(), as in an import that
        # makes dataclasses, though it was handled. The next exec() makes it forget.
        exec("")
