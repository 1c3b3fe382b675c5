"""Each primitive checks that it is legal, and only then edits the schedule's records."""
