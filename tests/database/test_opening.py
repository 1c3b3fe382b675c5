"""Locations, other people's files, and the schema's history."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from postgres import PASSWORD, free_port
from records import fill

from tracetune.base.errors import DatabaseError
from tracetune.database import export_format, schema, upgrade
from tracetune.database.database import Database
from tracetune.database.store import Store

FROZEN = Path(__file__).with_name("frozen")


def test_a_mistyped_path_creates_nothing(tmp_path):
    with pytest.raises(DatabaseError, match="there is no database at"):
        Database(tmp_path / "rusn.db")
    with pytest.raises(DatabaseError, match="there is no database at"):
        Database(f"sqlite:///{tmp_path}/rusn.db")
    with pytest.raises(DatabaseError, match="there is no folder"):
        Database(tmp_path / "missing" / "runs.db", create=True)
    with pytest.raises(DatabaseError, match="is a folder"):
        Database(tmp_path, create=True)
    assert list(tmp_path.iterdir()) == []


def test_the_default_location(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRACETUNE_DB", raising=False)
    Database(create=True).close()
    monkeypatch.setenv("TRACETUNE_DB", "odd ?#%20é.db")
    Database(create=True).close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["odd ?#%20é.db", "tracetune.db"]


@pytest.mark.parametrize("create", [False, True])
def test_someone_elses_file_is_left_untouched(tmp_path, create):
    with closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE customers (name TEXT)")
    (tmp_path / "notes.txt").write_text("not a database, but long enough to have a header\n" * 10)
    for name, reason in [("theirs.db", "not a tracetune database"), ("notes.txt", "not a database")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(DatabaseError, match=reason):
            Database(tmp_path / name, create=create)
        assert (tmp_path / name).read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2


def test_a_database_from_a_newer_release_is_refused(new_location):
    location = new_location()
    Database(location, create=True).close()
    with Store(location, create=False).writing() as connection:
        connection.execute(schema.version.update().values(version_num="9999"))
    with pytest.raises(DatabaseError, match="newer release"):
        Database(location, create=True)


def test_a_query_does_not_fill_an_empty_server_database(server):
    with pytest.raises(DatabaseError, match="is empty"):
        Database(server.new_database())


def test_passwords_are_never_shown(server):
    location = server.new_database()
    in_query = location.replace(f":{PASSWORD}@", "@") + f"?password={PASSWORD}"
    for url in (location, in_query):
        with Database(url, create=True) as db:
            assert PASSWORD not in db.name + repr(db)
    for url, reason in [
        (location.replace(PASSWORD, PASSWORD + "x"), "authentication failed"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/runs", "refused"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1:port/runs", "is not like"),
        (f"postgresql:/me:{PASSWORD}@127.0.0.1/runs", "is not like"),
        (f"postgresql://me:x@{PASSWORD}@127.0.0.1/runs", "is not like"),
        (f"postgresql//me:{PASSWORD}@127.0.0.1/runs", "is not like"),
        (f"postgresql+psycopg:/me:{PASSWORD}@127.0.0.1/runs", "is not like"),
        (f"postgresql://me:x@{PASSWORD}/y@127.0.0.1/runs", "is not like"),
        (f"host=127.0.0.1 password={PASSWORD}", "is not like"),
        (f"postgresql://me:{PASSWORD}@/runs?host=127.0.0.1&port=x", "not valid"),
        (f"mysql://me:{PASSWORD}@127.0.0.1/runs", "sqlite or postgresql"),
    ]:
        with pytest.raises(DatabaseError, match=reason) as caught:
            Database(url)
        assert PASSWORD not in str(caught.value)


def test_the_migrations_lead_to_the_current_schema(new_location):
    migrated, created = Store(new_location(), create=True), Store(new_location(), create=True)
    upgrade.make_current(created, create=True)
    with migrated.writing() as connection, created.reading() as reference:
        upgrade.migrate(connection)
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []
        for view in schema.VIEWS:
            definitions = [
                sa.inspect(side).get_view_definition(view).split() for side in (connection, reference)
            ]
            assert definitions[0] == definitions[1]


def test_a_current_database_does_not_load_alembic(tmp_path):
    code = (
        "import sys; from tracetune.database.database import Database\n"
        "Database('runs.db', create=True).close(); Database('runs.db').best()\n"
        "assert 'alembic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def assert_holds_the_frozen_records(db):
    best = [(r.workload.operator, r.cost, r.unit, r.speedup, r.trace) for r in db.best()]
    assert best == [
        ("matmul_add", 90000, "packets", None, [["split", "p"]]),
        ("matmul_add", 0.002, "seconds", 2.0, [["split", "a"]]),
        ("softmax", 0.0001, "seconds", 1.0, [["split", "default"]]),
    ]
    assert [(s.model_name, s.trials, s.failed) for s in db.sessions()] == [
        ("bert.onnx", 6, 1),
        ("mlp.onnx", 3, 2),
    ]
    assert [choice.cost for choice in db.choices("key-bert")] == [0.02]
    assert sorted(s.features for s in db.training_sample(db.sessions()[0].target, 2)) == [[1, 0.5], [2, 0.25]]
    assert len(fill(db).sessions()) == 4


@pytest.mark.parametrize(
    "revision", sorted(p.name[:4] for p in upgrade.MIGRATIONS.glob("versions/[0-9]*.py"))
)
def test_a_database_of_every_schema_opens(tmp_path, revision):
    shutil.copyfile(FROZEN / f"schema-{revision}.sqlite", tmp_path / "old.db")
    with Database(tmp_path / "old.db") as db:
        assert_holds_the_frozen_records(db)


@pytest.mark.parametrize("version", range(1, export_format.VERSION + 1))
def test_an_export_of_every_format_imports(db, version):
    db.import_(FROZEN / f"export-{version}.jsonl")
    assert_holds_the_frozen_records(db)
