"""The `tracetune` command. Its modules import heavy libraries only inside the command that needs them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

from tracetune.cli.interruption import Run, summarising

# Imports and compilation make many objects that stay, which Python would scan for cycles every 700.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Before the slow imports, since `--time` and Ctrl-C cover start-up.
    run = Run(sys.argv[1:] if arguments is None else arguments)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with summarising(run):
        from tracetune.cli.app import execute

        execute(run)
