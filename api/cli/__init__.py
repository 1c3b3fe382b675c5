"""The `tracetune` command. Its modules import heavy libraries only inside the command that needs them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NoReturn


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Before any import, since `--time` covers start-up.
    started = time.monotonic()
    from tracetune.cli.app import execute

    execute(arguments, started)
