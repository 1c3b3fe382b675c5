"""Transactions on a SQLite file or a PostgreSQL server, with every failure as a `DatabaseError`."""

from __future__ import annotations

import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tracetune.base.errors import DatabaseError

Location = str | os.PathLike[str] | None

DEFAULT_FILE = "tracetune.db"
# Long enough to sit out another process's import of a million trials.
BUSY_SECONDS = 600
_LIKE_A_URL = re.compile(r"://|^postgres(ql)?(\+\w+)?(:|//)|:[^/]*@|\bpassword\s*=")
WRITER_LOCK = int.from_bytes(b"tracetun")


class Store:
    def __init__(self, location: Location, create: bool) -> None:
        url = _url(location)
        self.path = file_of(location)
        # The query string may hold a password too.
        self.name = str(self.path or url.set(query={}).render_as_string(hide_password=True))
        self._engine = _sqlite_engine(self.path, create) if self.path else _postgresql_engine(url)
        self._writers: dict[int, Any] = {}

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A transaction that sees one state of the database throughout."""
        with self._connection("read") as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that commits on leaving. Writers take turns, so each may read and then write."""
        thread = threading.get_ident()
        # Ctrl-C can strike where no `with` block ends the transaction, and its lock would stop this one.
        _roll_back(self._writers.pop(thread, None))
        with self._connection("write to") as connection:
            try:
                if self.path:
                    self._writers[thread] = connection.connection.dbapi_connection
                    _retry_while_busy(connection, "BEGIN IMMEDIATE")
                else:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(WRITER_LOCK)))
                yield connection
                connection.commit()
            except Exception:
                self._writers.pop(thread, None)
                raise
            self._writers.pop(thread, None)

    def use_write_ahead_log(self) -> None:
        """Lets SQLite's readers work beside a writer. It changes the file, so that must be ours."""
        if self.path:
            with self._connection("write to") as connection:
                # A trial takes about 2 KB, which would leave a page of the usual size half empty.
                _retry_while_busy(connection, "PRAGMA page_size = 8192")
                _retry_while_busy(connection, "PRAGMA journal_mode = WAL")

    def compact(self) -> None:
        """Gives a SQLite file's free pages back. A server does so by itself."""
        if self.path:
            with self._connection("compact") as connection:
                _retry_while_busy(connection, "VACUUM")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _connection(self, action: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.StatementError as error:
            reason = " ".join(str(error.orig).split("\n")[0].split())
            if getattr(error, "connection_invalidated", False):
                reason = f"the connection was lost ({reason})"
            raise DatabaseError(f"cannot {action} the database {self.name}: {reason}") from error


def default_exists() -> bool:
    """Whether there is a database to use when none is named."""
    return bool(os.environ.get("TRACETUNE_DB")) or os.path.exists(DEFAULT_FILE)


def file_of(location: Location) -> Path | None:
    """The SQLite file that a location names, whether or not it exists; None for a server."""
    url = _url(location)
    return Path(url.database or "") if url.get_backend_name() == "sqlite" else None


def _url(location: Location) -> sa.URL:
    text = (os.environ.get("TRACETUNE_DB") or DEFAULT_FILE) if location is None else os.fspath(location)
    # A mistyped URL is not taken for a path, or its password would be shown.
    is_url = _LIKE_A_URL.search(text)
    try:
        url = sa.make_url(text) if is_url else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or (url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}"):
        raise DatabaseError(
            "the database URL is not like postgresql://user:password@host:port/name "
            "(write an @ in a password as %40)"
        )
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise DatabaseError(f"the database must be sqlite or postgresql, not {url.get_backend_name()}")
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise DatabaseError("a SQLite database needs the path of a file")
    return url


def _sqlite_engine(path: Path, create: bool) -> sa.Engine:
    if os.path.isdir(path):
        raise DatabaseError(f"{path} is a folder, not a database")
    if not create and not os.path.exists(path):
        raise DatabaseError(f"there is no database at {path}")
    if not os.path.isdir(path.parent):
        raise DatabaseError(f"cannot create the database {path}: there is no folder {path.parent}")
    path = path.resolve()
    options = "mode=rwc" if create else "mode=rw"
    read_only = path.exists() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))
    if read_only and not Path(f"{path}-wal").exists():
        # Even a reader makes side files: here it could not, or its own would lock the file's owner out.
        options = "mode=ro&immutable=1"

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?{options}", uri=True, timeout=5, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool)
    # An interrupted connection is closed, but keeps its lock for as long as a traceback holds its cursor.
    sa.event.listen(engine, "invalidate", lambda connection, *_: _roll_back(connection))
    return engine


def _roll_back(connection: sqlite3.Connection | None) -> None:
    if connection is not None:
        with suppress(sqlite3.Error):
            connection.rollback()


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    if url.drivername == "postgresql":
        url = url.set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"connect_timeout": "10", **url.query})
    try:
        return sa.create_engine(url, pool_pre_ping=True)
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise DatabaseError(f"PostgreSQL needs a driver: pip install 'psycopg[binary]' ({error})") from error
    except sa.exc.ArgumentError:
        raise DatabaseError("the database URL has a host or port option that is not valid") from None


def _retry_while_busy(connection: sa.Connection, statement: str) -> None:
    """Waits for SQLite's write lock in Python: SQLite's own waiting does not hear Ctrl-C."""
    deadline = time.monotonic() + BUSY_SECONDS
    connection.exec_driver_sql("PRAGMA busy_timeout = 200")
    while True:
        try:
            connection.exec_driver_sql(statement).close()
            break
        except sa.exc.OperationalError as error:
            busy = getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
            if not busy or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    connection.exec_driver_sql("PRAGMA busy_timeout = 5000")
