"""What an earlier release tuned still serves a build: kernels keep their keys, and traces their meaning."""

import pytest
from freeze import RECORDS, TUNED_FOR, TUNED_KERNELS

import tracetune as tt


@pytest.mark.parametrize("path", sorted(RECORDS.glob("traces-*.jsonl")), ids=lambda path: path.stem)
def test_the_traces_of_every_release_serve_a_build(tmp_path, path):
    with tt.Database(tmp_path / "runs.db", create=True) as db:
        db.import_(path)
        records = db.best(4)
        assert len(records) == 4 * len(TUNED_KERNELS)
        for record in records:
            assert "for " in tt.RecordView(record).loops
        for kernel in TUNED_KERNELS:
            (report,) = tt.report_of(tt.build(kernel, db, strict=True, **TUNED_FOR)).kernels
            assert report.versions[0].trace == db.best_by_kernel([report.key])[report.key][0].trace
