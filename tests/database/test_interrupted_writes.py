import pytest

from tracetune.database import store


@pytest.mark.parametrize("invalidated", [False, True])
def test_an_abandoned_write_does_not_block_the_next(tmp_path, monkeypatch, invalidated):
    monkeypatch.setattr(store, "BUSY_SECONDS", 1)
    opened = store.Store(tmp_path / "runs.db", create=True)
    opened.use_write_ahead_log()
    abandoned = opened.writing()
    connection = abandoned.__enter__()
    connection.exec_driver_sql("CREATE TABLE half (n)")
    rows = connection.exec_driver_sql("INSERT INTO half VALUES (1), (2), (3) RETURNING n")
    if invalidated:
        connection.invalidate()
    with opened.writing() as second:
        assert second.exec_driver_sql("SELECT count(*) FROM sqlite_master").scalar() == 0
    del rows
