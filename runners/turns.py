"""Lets tuning sessions on one machine take turns, so that none times while another computes."""

from __future__ import annotations

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A session that is suspended keeps its locks, and must not stop the others for good.
_PATIENCE_SECONDS = 10.0
_LEASE_SECONDS = 2.0
_POLL_SECONDS = 0.001


class Turns:
    """Every session holds the cores' lock shared while it works, and exclusive while it times.

    Whoever waits holds a second lock, the gate, so that nobody can overtake them.
    """

    def __init__(self, folder: Path | None = None) -> None:
        folder = folder or Path(tempfile.gettempdir())
        self._gate, self._cores = (_open(folder / f"tracetune-{name}.lock") for name in ("gate", "cores"))
        self._patience = _PATIENCE_SECONDS
        self._is_sharing = False
        self._lease: threading.Timer | None = None

    def share(self, deadline: float) -> None:
        """Waits until nobody times, and keeps others from timing until `alone` or `close`."""
        self._end_lease()
        if not self._is_sharing:
            self._take(fcntl.LOCK_SH, deadline)
            self._is_sharing = True

    def share_briefly(self, deadline: float) -> None:
        """For a caller that will work on, or may leave its runner idle and hold everybody up."""
        self.share(deadline)
        self._lease = threading.Timer(_LEASE_SECONDS, self._rest)
        self._lease.daemon = True
        self._lease.start()

    @contextmanager
    def alone(self, deadline: float) -> Iterator[None]:
        self._end_lease()
        self._take(fcntl.LOCK_EX, deadline)
        try:
            yield
        except BaseException:
            self._rest()
            raise
        self.share_briefly(deadline)

    def close(self) -> None:
        self._end_lease()
        os.close(self._gate)
        os.close(self._cores)

    def _end_lease(self) -> None:
        if self._lease:
            self._lease.cancel()
            self._lease.join()
            self._lease = None

    def _rest(self) -> None:
        self._is_sharing = False
        fcntl.flock(self._cores, fcntl.LOCK_UN)

    def _take(self, mode: int, deadline: float) -> None:
        self._rest()
        limit = min(deadline, time.monotonic() + self._patience)
        try:
            taken = _lock(self._gate, fcntl.LOCK_EX, limit) and _lock(self._cores, mode, limit)
        finally:
            fcntl.flock(self._gate, fcntl.LOCK_UN)
        if not taken:
            self._patience = 0
        elif mode == fcntl.LOCK_EX:
            self._patience = _PATIENCE_SECONDS


def _open(path: Path) -> int:
    # Reading is enough to lock, and all that another user's file in a shared folder allows.
    try:
        file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.fchmod(file, 0o444)
    return file


def _lock(file: int, mode: int, limit: float) -> bool:
    while True:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= limit:
                return False
            time.sleep(_POLL_SECONDS)
