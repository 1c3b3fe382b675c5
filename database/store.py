"""Transactions on a SQLite file or a PostgreSQL server, with every failure as a `DatabaseError`."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from tracetune.base.errors import DatabaseError
from tracetune.database import locations, postgresql, sqlite

# Long enough to sit out another process's import of a million trials.
BUSY_SECONDS = 600


class Store:
    def __init__(self, location: locations.Location, create: bool) -> None:
        place = locations.resolve(location)
        self.path: Path | None = None
        if isinstance(place, Path):
            self.path, self.name = place, str(place)
            self._engine = sqlite.engine_for(place, create)
        else:
            # The query string may hold a password too.
            self.name = place.set(query={}).render_as_string(hide_password=True)
            self._engine = postgresql.engine_for(place)
        self._last_writers: dict[int, sa.Connection] = {}

    @contextmanager
    def reading(self, engine: sa.Engine | None = None) -> Iterator[sa.Connection]:
        """A transaction that sees one state of the database throughout."""
        with self._connection("read", engine) as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def inspecting(self) -> Iterator[sa.Connection]:
        """Reading for a database that may yet be refused: closing it will not fold its log into it."""
        if not (self.path and sqlite.has_log(self.path)):
            with self.reading() as connection:
                yield connection
            return
        engine = sqlite.engine_with(self.path, "mode=ro")
        try:
            with self.reading(engine) as connection:
                yield connection
        finally:
            engine.dispose()

    @contextmanager
    def writing(self, patience: float = BUSY_SECONDS) -> Iterator[sa.Connection]:
        """A transaction that commits on leaving. Writers take turns, so each may read and then write."""
        self._drop_abandoned_write()
        with self._connection("write to") as connection:
            self._last_writers[threading.get_ident()] = connection
            if self.path:
                sqlite.retry_while_busy(connection, "BEGIN IMMEDIATE", patience)
            else:
                postgresql.take_write_lock(connection, patience)
            yield connection
            connection.commit()

    def claim_file(self) -> None:
        """Marks a SQLite file as ours, and lets its readers work beside a writer."""
        if self.path:
            with self._connection("write to") as connection:
                # A trial takes about 2 KB, which would leave a page of the usual size half empty.
                settings = "page_size = 8192", f"application_id = {sqlite.APPLICATION_ID}"
                # The log comes last, so that the mark is in the main file.
                for setting in (*settings, "journal_mode = WAL"):
                    sqlite.retry_while_busy(connection, f"PRAGMA {setting}", BUSY_SECONDS)

    @contextmanager
    def standing_in(self) -> Iterator[sa.Connection]:
        """Puts a database in memory in the place of the file. It is read-only after the block."""
        self._engine.dispose()
        self._engine = sqlite.engine_in_memory()
        with self._connection("read") as connection:
            yield connection
            connection.exec_driver_sql("PRAGMA query_only = ON")

    def compact(self) -> None:
        """Gives a SQLite file's free pages back. A server does so by itself."""
        if self.path:
            with self._connection("compact") as connection:
                sqlite.retry_while_busy(connection, "VACUUM", BUSY_SECONDS)

    def close(self) -> None:
        self._drop_abandoned_write()
        self._engine.dispose()

    def _drop_abandoned_write(self) -> None:
        """Ctrl-C can strike where no `with` block ends a transaction, which then keeps the lock."""
        if connection := self._last_writers.pop(threading.get_ident(), None):
            _drop(connection)

    @contextmanager
    def _connection(self, action: str, engine: sa.Engine | None = None) -> Iterator[sa.Connection]:
        try:
            with (engine or self._engine).connect() as connection:
                try:
                    yield connection
                except KeyboardInterrupt:
                    # It may have struck within the driver, so the connection is not fit for reuse.
                    _drop(connection)
                    raise
        except sa.exc.StatementError as error:
            reason = " ".join(str(error.orig).split("\n")[0].split())
            if getattr(error, "connection_invalidated", False):
                reason = f"the connection was lost ({reason})"
            raise DatabaseError(f"cannot {action} the database {self.name}: {reason}") from error
        except json.JSONDecodeError as error:
            raise DatabaseError(
                f"the database {self.name} is damaged: {error.doc!r:.60} is not JSON"
            ) from None


def _drop(connection: sa.Connection) -> None:
    if not connection.closed:
        connection.invalidate()
