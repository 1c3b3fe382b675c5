from pathlib import Path

import pytest
from commands import is_refused, small_model, succeeds
from records import fill, trial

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
