"""Alembic runs this file. `upgrade.migrate` gives it a connection with an open transaction."""

from alembic import context

from tracetune.database import schema

context.configure(
    connection=context.config.attributes["connection"],
    version_table=schema.VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
