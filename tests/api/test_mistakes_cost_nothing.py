import os
import subprocess
from pathlib import Path

import onnx
import pytest
from commands import PROGRAM, in_new_process, is_refused, small_model, succeeds
from records import CPU, fill, trial

import tracetune as tt


@pytest.mark.parametrize("command", ["export", "build"])
def test_no_output_replaces_a_database(command):
    for name in ("runs.db", "team.db"):
        with tt.Database(name, create=True) as db:
            fill(db)
    before = Path("team.db").read_bytes()
    words = ("db", "export") if command == "export" else ("build", small_model())
    assert "SQLite database" in is_refused(*words, "--db", "runs.db", "-o", "team.db")
    assert Path("team.db").read_bytes() == before


def test_a_url_in_the_wrong_place_is_not_repeated():
    assert "hunter2" not in is_refused("db", "best", "postgresql://me:hunter2@127.0.0.1/runs")


def test_an_old_export_does_not_revive_a_wrong_trace():
    with tt.Database("runs.db", create=True) as db:
        db.record(trial("slow", 2.0), wrong := trial("wrong", 1.0))
        succeeds("db", "export", "--db", "runs.db", "--top", 1, "-o", "best.jsonl")
        db.record(trial("wrong", failure="wrong", verdict="lost"))
        db.prune(1)
        Path("twice.jsonl").write_text(("\ufeff" + Path("best.jsonl").read_text()) * 2)
        succeeds("db", "import", "twice.jsonl", "--db", "runs.db")
        (best,) = db.best()
        assert best.cost == 2.0 != wrong.cost


def test_a_failed_import_creates_no_database_and_a_pipe_can_be_imported():
    with tt.Database("runs.db", create=True) as db:
        fill(db).export("all.jsonl")
    Path("cut.jsonl").write_bytes(Path("all.jsonl").read_bytes()[:-9])
    assert "line" in is_refused("db", "import", "cut.jsonl", "--db", "new.db")
    assert not list(Path().glob("new*"))
    with subprocess.Popen(["cat", "all.jsonl"], stdout=subprocess.PIPE) as cat:
        pipe = f"/dev/fd/{cat.stdout.fileno()}"
        assert succeeds("db", "import", pipe, "--db", "new.db", "--json")["added"] == 9


def test_overlong_names_are_refused():
    fill(tt.Database("runs.db", create=True)).close()
    onnx.save(small_model(), "small.onnx")
    for command in [
        "db best --db NAME",
        "db import NAME",
        "db export --db runs.db -o NAME",
        "db coverage NAME --db runs.db",
        "build small.onnx -o NAME",
        "build small.onnx -o NAME/a.tt",
        "build small.onnx -o a.tt --db NAME",
        "bench NAME",
    ]:
        assert "xxx" in is_refused(*command.replace("NAME", "x" * 300).split()), command


@pytest.mark.parametrize("count", [1, 500], ids=["within the buffer", "beyond it"])
def test_output_that_cannot_be_written(count):
    with tt.Database(create=True) as db:
        db.record(*(trial(str(number), 1.0) for number in range(count)))

    def ending(output):
        command = [*PROGRAM, "db", "best", "--top", "500", "--csv"]
        environment = os.environ | {"PYTHONUNBUFFERED": ""}
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment)
        return done.returncode, done.stderr

    with open("/dev/full", "w") as full:
        status, message = ending(full)
    assert status == 2 and message.endswith("No space left on device\n") and message.count("\n") == 1
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as unread:
        assert ending(unread) == (1, "")


def test_a_name_that_the_locale_cannot_spell(monkeypatch):
    with tt.Database(create=True) as db:
        db.start_session("réseau.onnx", "key", CPU, [])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "r\\xe9seau.onnx" in succeeds("db", "sessions", run=in_new_process)
