"""TVM MetaSchedule as a peer."""
