"""Fails unless a wheel holds every source file, migrations and data included, and nothing beside them."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

folders = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
expected = {
    package.replace(".", "/") + path.removeprefix(folder)
    for package, folder in folders.items()
    for path in subprocess.check_output([*listing, folder], text=True).splitlines()
    if Path(path).exists()
}
packed = {name for name in zipfile.ZipFile(sys.argv[1]).namelist() if ".dist-info/" not in name}
if packed != expected:
    sys.exit(f"missing from the wheel: {sorted(expected - packed)}\nunexpected: {sorted(packed - expected)}")
print(f"The wheel holds all {len(packed)} files.")
