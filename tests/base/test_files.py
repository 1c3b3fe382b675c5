import os
import signal
import subprocess
import sys

import pytest

from tracetune.base import files
from tracetune.base.errors import ArtifactError, UsageError
from tracetune.base.files import atomic_write, ensure_writable


@pytest.fixture(params=["unnamed", "named"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(files, "_open_unnamed", lambda folder: None)
    return tmp_path


def test_it_creates_and_replaces(folder):
    for contents in (b"first", b"second"):
        with atomic_write(folder / "out") as file:
            file.write(contents)
        assert (folder / "out").read_bytes() == contents
        assert os.listdir(folder) == ["out"]


def test_an_exception_leaves_the_old_file(folder):
    (folder / "out").write_bytes(b"old")
    with pytest.raises(KeyError), atomic_write(folder / "out") as file:
        file.write(b"new")
        raise KeyError
    assert os.listdir(folder) == ["out"]
    assert (folder / "out").read_bytes() == b"old"


def test_links_and_permissions_stay(folder):
    (folder / "real").touch(0o600)
    (folder / "link").symlink_to("real")
    with atomic_write(folder / "link") as file:
        file.write(b"new")
    assert (folder / "link").is_symlink()
    assert (folder / "real").read_bytes() == b"new"
    assert (folder / "real").stat().st_mode & 0o777 == 0o600


def test_a_killed_writer_leaves_nothing(tmp_path):
    script = """
import os, signal
from tracetune.base.files import atomic_write
with atomic_write("out") as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["missing/out", "."])
def test_impossible_paths_are_refused(tmp_path, name):
    with pytest.raises(UsageError, match="cannot write"):
        ensure_writable(tmp_path / name)
    with pytest.raises(ArtifactError, match="cannot write"), atomic_write(tmp_path / name, ArtifactError):
        pass
    assert os.listdir(tmp_path) == []
