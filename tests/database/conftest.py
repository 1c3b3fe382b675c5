import itertools
import os

import pytest
from postgres import find_programs, running_server

from tracetune.database.database import Database


@pytest.fixture(scope="session")
def server():
    programs = find_programs()
    if programs is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the server: apt-get install postgresql")
    with running_server(programs) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def new_location(request, tmp_path):
    """Each call gives a place with no tracetune database in it yet."""
    if request.param == "postgresql":
        server = request.getfixturevalue("server")
        request.addfinalizer(server.drop_databases)
        return server.new_database
    numbers = itertools.count()
    return lambda: str(tmp_path / f"runs{next(numbers)}.db")


@pytest.fixture
def new_db(new_location):
    opened = []

    def create():
        opened.append(Database(new_location(), create=True))
        return opened[-1]

    yield create
    for database in opened:
        database.close()


@pytest.fixture
def db(new_db):
    return new_db()
