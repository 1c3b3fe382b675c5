"""Where a database is. A plain path needs no SQLAlchemy, which is slow to import."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tracetune.base.errors import DatabaseError

if TYPE_CHECKING:
    from sqlalchemy import URL

Location = str | os.PathLike[str] | None

DEFAULT_FILE = "tracetune.db"
# A mistyped URL is not taken for a path, or its password would be shown.
_LIKE_A_URL = re.compile(r"://|^postgres(ql)?(\+\w+)?(:|//)|:[^/]*@|\bpassword\s*=")


def default_exists() -> bool:
    """Whether there is a database to use when none is named."""
    return bool(os.environ.get("TRACETUNE_DB")) or os.path.exists(DEFAULT_FILE)


def file_of(location: Location) -> Path | None:
    """The SQLite file that a location names, whether or not it exists; None for a server."""
    place = resolve(location)
    return place if isinstance(place, Path) else None


def resolve(location: Location) -> Path | URL:
    """A SQLite file, or the URL of a PostgreSQL database."""
    text = (os.environ.get("TRACETUNE_DB") or DEFAULT_FILE) if location is None else os.fspath(location)
    if _LIKE_A_URL.search(text):
        url = _parse(text)
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url
        if url.get_backend_name() != "sqlite":
            raise DatabaseError(f"the database must be sqlite or postgresql, not {url.get_backend_name()}")
        text = url.database or ""
    if text in ("", ":memory:") or "\0" in text:
        raise DatabaseError("a SQLite database needs the path of a file")
    return Path(text)


def _parse(text: str) -> URL:
    import sqlalchemy as sa

    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or (url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}"):
        raise DatabaseError(
            "the database URL is not like postgresql://user:password@host:port/name "
            "(write an @ in a password as %40)"
        )
    return url
