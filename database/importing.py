"""Reads an export into the database."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from tracetune.base.errors import DatabaseError, UsageError
from tracetune.database import export_format as lines
from tracetune.database.records import Choice, Session, TargetRecord, Trial, Use, Workload
from tracetune.database.writer import Writer

T = TypeVar("T")


@dataclass(frozen=True)
class ImportResult:
    added: int
    already_present: int


def import_file(writer: Writer, path: str | os.PathLike[str]) -> ImportResult:
    reader = _Reader(writer)
    try:
        # Undecodable bytes pass here and fail in the JSON decoder, where their line is known.
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            added = writer.add_trials(reader.read(file, os.fspath(path)))
    except OSError as error:
        raise DatabaseError(f"cannot read {path}: {error.strerror}") from error
    return ImportResult(added, reader.trial_count - added)


class _Reader:
    """Yields the trials, to be stored in batches, and stores all else as it comes."""

    def __init__(self, writer: Writer) -> None:
        self.trial_count = 0
        self._writer = writer
        self._has_header = False
        self._targets: dict[str, TargetRecord] = {}
        self._workloads: dict[str, Workload] = {}
        self._sessions: dict[str, int] = {}

    def read(self, file: Iterable[str], name: str) -> Iterator[Trial]:
        decoder = msgspec.json.Decoder(lines.AnyLine)
        for number, text in enumerate(file, 1):
            # Each of several files that were joined brings its own byte-order mark.
            if not (text := text.removeprefix("\ufeff")).strip():
                continue
            try:
                trial = self._take(decoder.decode(text))
            except (msgspec.DecodeError, UsageError, UnicodeError, RecursionError) as error:
                reason = "not UTF-8 text" if isinstance(error, UnicodeError) else error
                raise DatabaseError(f"{name}, line {number}: {reason}; nothing was imported") from None
            if trial:
                self.trial_count += 1
                yield trial
        if not self._has_header:
            raise DatabaseError(f"{name} is empty, so it is no tracetune export")

    def _take(self, line: lines.AnyLine) -> Trial | None:
        if not self._has_header and not isinstance(line, lines.Header):
            raise UsageError('an export starts with {"kind":"tracetune-export","version":1}')
        match line:
            case lines.TrialLine():
                return self._trial(line)
            case lines.Header():
                if line.version > lines.VERSION:
                    raise UsageError(f"format {line.version} is from a newer release: upgrade tracetune")
                self._has_header = True
            case lines.TargetLine():
                self._targets[line.ref] = _record(TargetRecord, line, features=tuple(sorted(line.features)))
            case lines.WorkloadLine():
                self._workloads[line.ref] = _record(Workload, line)
            case lines.SessionLine():
                target = _defined(self._targets, "target", line.target)
                uses = [
                    _record(Use, u, workload=_defined(self._workloads, "workload", u.workload))
                    for u in line.uses
                ]
                self._sessions[line.uid] = self._writer.add_session(
                    _record(Session, line, id=0, target=target)
                )
                self._writer.add_uses(self._sessions[line.uid], uses)
            case lines.ChoiceLine():
                self._writer.add_choice(
                    _record(Choice, line, target=_defined(self._targets, "target", line.target))
                )
        return None

    def _trial(self, line: lines.TrialLine) -> Trial:
        if line.features and len(line.features) % 4:
            raise UsageError("the features are not a whole number of float32 values")
        return _record(
            Trial,
            line,
            workload=_defined(self._workloads, "workload", line.workload),
            target=_defined(self._targets, "target", line.target),
            session_id=line.session and _defined(self._sessions, "session", line.session),
            features=None if line.features is None else array("f", line.features),
        )


def _record(kind: type[T], line: msgspec.Struct, **others: Any) -> T:
    fields = msgspec.structs.asdict(line)
    # References that mean something only within the file.
    for name in ("ref", "session", "uses"):
        fields.pop(name, None)
    return kind(**fields | others)


def _defined(known: Mapping[str, T], kind: str, reference: str) -> T:
    if reference not in known:
        raise UsageError(f"no earlier line defines the {kind} {reference!r}")
    return known[reference]
