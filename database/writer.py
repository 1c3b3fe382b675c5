"""Adds sessions, trials and choices within one transaction."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from tracetune.database import ranking, rows, schema
from tracetune.database.records import Choice, Session, Trial, Use
from tracetune.database.store import Store


class Writer:
    """Each method passes over what is already stored under the same uid."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.id_of = functools.cache(functools.partial(rows.ensure_id, connection))
        self._added: Counter[ranking.Pair] = Counter()
        self._failed: Counter[ranking.Pair] = Counter()

    def add_session(self, session: Session) -> int:
        table = schema.sessions
        stored = self.connection.execute(table.select().filter_by(uid=session.uid)).first()
        if stored is None:
            row = rows.to_row(table, session, target_id=self.id_of(session.target))
            return rows.insert(self.connection, table, row)
        if stored.finished is None and session.finished is not None:
            ending = {"state": session.state, "finished": session.finished}
            self.connection.execute(table.update().filter_by(id=stored.id), ending)
        return stored.id

    def add_uses(self, session_id: int, uses: Iterable[Use]) -> None:
        table = schema.uses
        stored = set(self.connection.scalars(sa.select(table.c.workload_id).filter_by(session_id=session_id)))
        for use in uses:
            if (workload_id := self.id_of(use.workload)) not in stored:
                stored.add(workload_id)
                row = rows.to_row(table, use, session_id=session_id, workload_id=workload_id)
                self.connection.execute(table.insert(), row)

    def add_trials(self, trials: Iterable[Trial]) -> int:
        """Returns how many were new."""
        table = schema.trials
        count = 0
        for batch in rows.batches(trials):
            new = {trial.uid: trial for trial in batch}
            for uid in self.connection.scalars(sa.select(table.c.uid).where(table.c.uid.in_(new))):
                del new[uid]
            values = []
            for trial in new.values():
                pair = self.id_of(trial.workload), self.id_of(trial.target)
                self._added[pair] += 1
                self._failed[pair] += trial.failure is not None
                values.append(rows.to_row(table, trial, workload_id=pair[0], target_id=pair[1]))
            if values:
                self.connection.execute(table.insert(), values)
            count += len(values)
        return count

    def add_choice(self, choice: Choice) -> None:
        table = schema.choices
        if self.connection.scalar(sa.select(table.c.id).filter_by(uid=choice.uid)) is None:
            rows.insert(
                self.connection, table, rows.to_row(table, choice, target_id=self.id_of(choice.target))
            )

    def update_standings(self) -> None:
        for pair, added in self._added.items():
            ranking.update_standing(self.connection, pair, added, self._failed[pair])


@contextmanager
def writing(store: Store) -> Iterator[Writer]:
    with store.writing() as connection:
        writer = Writer(connection)
        yield writer
        writer.update_standings()
