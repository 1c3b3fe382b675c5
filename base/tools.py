"""The programs that code for other machines needs."""

from __future__ import annotations

import shutil

from tracetune.base.errors import UsageError

# What each is for, and the package that has it on Debian and Ubuntu.
TOOLS = {
    "ld.lld": ("Hexagon, boards and object files", "lld"),
    "qemu-hexagon": ("emulating Hexagon", "qemu-user"),
    "qemu-aarch64": ("emulating AArch64", "qemu-user"),
    "qemu-x86_64": ("emulating x86-64", "qemu-user"),
}


def how_to_get(tool: str) -> str:
    purpose, package = TOOLS[tool]
    return f"needed for {purpose}: sudo apt-get install {package}"


def find_tool(tool: str) -> str:
    if path := shutil.which(tool):
        return path
    raise UsageError(f"{tool} is not on the PATH; it is {how_to_get(tool)}")
