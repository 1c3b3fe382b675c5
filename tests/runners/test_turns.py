import fcntl
import math
import threading
import time

import pytest

from tracetune.runners import turns
from tracetune.runners.turns import Turns


def test_nobody_works_while_another_times(tmp_path):
    doing, clashes = {}, []

    def session(name):
        mine = Turns(tmp_path)
        for _ in range(15):
            mine.share(math.inf)
            doing[name] = "working"
            time.sleep(0.002)
            doing[name] = None
            with mine.alone(math.inf):
                doing[name] = "timing"
                time.sleep(0.002)
                clashes.append([what for other, what in list(doing.items()) if other != name and what])
                doing[name] = None
        mine.close()

    threads = [threading.Thread(target=session, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert clashes == [[]] * 45


def test_an_idle_runner_lets_go(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_LEASE_SECONDS", 0.05)
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 60)
    idle, other = Turns(tmp_path), Turns(tmp_path)
    idle.share_briefly(math.inf)
    with (
        other.alone(math.inf),
        open(tmp_path / "tracetune-cores.lock") as lock,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_a_suspended_session_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.05)
    suspended, other = Turns(tmp_path), Turns(tmp_path)
    suspended.share(math.inf)
    rounds = 0
    for _ in range(3):
        with other.alone(math.inf):
            rounds += 1
    assert rounds == 3
