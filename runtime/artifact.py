"""A built model, and the file that holds one or more of them.

The file is a preamble, a JSON table of contents, and then sections of bytes. The preamble holds the
format version, the lengths, and a CRC-32 of the table; the table holds a CRC-32 of each section.

The version also covers what the object code expects of its host: the context, boxes and the pool's entry
points. Models of different releases share one pool in a process.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, BinaryIO, Literal, TypeAlias

import numpy as np

from tracetune.base.errors import ArtifactError
from tracetune.base.files import atomic_write
from tracetune.base.target import Target, host
from tracetune.runtime.native import Array, aligned_bytes
from tracetune.runtime.program import Program, Signature, decode, encode

Mode: TypeAlias = Literal["compiled", "bytecode"]

FORMAT_VERSION = 1
_MAGIC = b"\x89tracetune\r\n"
_PREAMBLE = struct.Struct("<12sIQQI")  # magic, version, bytes in the file, bytes in the table, its CRC
_PIECE = 1 << 20


@dataclass(frozen=True, eq=False)
class Artifact:
    """`pool` and `boxes` are support code. `objects` are the kernels and any compiled program."""

    target: Target
    mode: Mode
    metadata: Mapping[str, Any]
    signatures: tuple[Signature, ...]
    bytecode: bytes
    pool: bytes
    boxes: bytes
    objects: tuple[bytes, ...]
    weights: Array

    @cached_property
    def program(self) -> Program:
        """Decoded on demand: the compiled mode needs it only for errors and registered functions."""
        return decode(self.bytecode)


def write_artifacts(path: str | os.PathLike[str], artifacts: Sequence[Artifact]) -> None:
    """Writes builds of one model for one or more targets. What they have in common is stored once."""
    sections: list[Array] = []
    checksums: list[int] = []
    by_checksum: dict[tuple[int, int], int] = {}

    def section(data: bytes | Array) -> int:
        contents = np.frombuffer(data, np.uint8)
        checksum = zlib.crc32(contents.data)
        number = by_checksum.setdefault((contents.size, checksum), len(sections))
        if number < len(sections) and np.array_equal(sections[number], contents):
            return number
        sections.append(contents)
        checksums.append(checksum)
        return len(sections) - 1

    builds = [
        {
            "target": asdict(artifact.target) | {"features": sorted(artifact.target.features)},
            "mode": artifact.mode,
            "metadata": artifact.metadata,
            "parts": [
                section(part)
                for part in (encode(artifact.signatures), artifact.bytecode, artifact.pool, artifact.boxes)
            ],
            "objects": [section(code) for code in artifact.objects],
            "weights": section(artifact.weights),
        }
        for artifact in artifacts
    ]
    lengths = [contents.size for contents in sections]
    table = json.dumps({"builds": builds, "lengths": lengths, "checksums": checksums}).encode()
    total = _PREAMBLE.size + len(table) + sum(lengths)
    with atomic_write(path, ArtifactError) as file:
        file.write(_PREAMBLE.pack(_MAGIC, FORMAT_VERSION, total, len(table), zlib.crc32(table)) + table)
        file.writelines(contents.data for contents in sections)


def read_artifact(path: str | os.PathLike[str]) -> Artifact:
    """The best build for this CPU. It is read into memory, so later changes to the file do not affect it."""
    try:
        with open(path, "rb") as file:
            table = _read_table(file)
            targets = [
                Target(**build["target"] | {"features": frozenset(build["target"]["features"])})
                for build in table["builds"]
            ]
            target = best_for_host(targets)
            pairs = zip(table["lengths"], table["checksums"], strict=True)
            sections = [_read_section(file, length, checksum) for length, checksum in pairs]
    except OSError as error:
        raise ArtifactError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    except ArtifactError as error:
        raise ArtifactError(f"{os.fspath(path)} {error}") from None
    build = table["builds"][targets.index(target)]
    signatures, bytecode, pool, boxes = (sections[number].tobytes() for number in build["parts"])
    objects = tuple(sections[number].tobytes() for number in build["objects"])
    weights = sections[build["weights"]]
    return Artifact(
        target, build["mode"], build["metadata"], decode(signatures), bytecode, pool, boxes, objects, weights
    )


def best_for_host(targets: Sequence[Target]) -> Target:
    """The one that uses the most of this CPU, or else that asks the least. Its own name settles a tie."""

    def merit(target: Target) -> tuple[bool, int, bool]:
        count, is_alike = len(target.features), target.architecture == host().architecture
        return is_alike, count if target.runs_here else -1 - count, target.name == host().name

    return max(targets, key=merit)


def require_runs_here(target: Target) -> None:
    if target.architecture != host().architecture:
        raise ArtifactError(f"the model is built for {target.architecture}, not for {host().architecture}")
    if lacking := sorted(target.features - host().features):
        raise ArtifactError(f"the model is built for {target.name}, and this CPU lacks {', '.join(lacking)}")


def _read_table(file: BinaryIO) -> dict[str, Any]:
    preamble = file.read(_PREAMBLE.size)
    if not preamble or not _MAGIC.startswith(preamble[: len(_MAGIC)]):
        raise ArtifactError("is not a tracetune artifact")
    if len(preamble) < _PREAMBLE.size:
        raise ArtifactError("is truncated")
    _, version, total, length, checksum = _PREAMBLE.unpack(preamble)
    if version != FORMAT_VERSION:
        raise ArtifactError(
            f"has format {version}, and this release reads up to {FORMAT_VERSION}: "
            "it is from a newer release, or damaged"
        )
    size = os.fstat(file.fileno()).st_size
    if size != total:
        raise ArtifactError(f"is truncated or altered: it has {size} bytes, not {total}")
    return json.loads(_read_section(file, min(length, size), checksum).tobytes())


def _read_section(file: BinaryIO, length: int, checksum: int) -> Array:
    contents = aligned_bytes(length)
    found = 0
    # In pieces, so that each is still in the cache for its checksum.
    for start in range(0, length, _PIECE):
        piece = contents[start : start + _PIECE].data
        file.readinto(piece)  # type: ignore[attr-defined]
        found = zlib.crc32(piece, found)
    if found != checksum:
        raise ArtifactError("is damaged or altered: a checksum does not match")
    return contents
