"""From a schedule's records to explicit loops."""
