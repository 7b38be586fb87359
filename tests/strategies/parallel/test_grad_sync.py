import overlap_jobs
import pytest
from cases import Case, assert_same_weights, train_plainly
from ranks import run_on


@pytest.mark.slow
def test_replicas_reduce_behind_the_backward_pass_and_miss_no_late_gradient():
    case = Case(batches=((8, 6),))
    jobs = [
        (case.under(stages=1, chunks=2, schedule=schedule, balance=balance), too_early)
        for schedule, balance in (("1f1b", [10]), ("zero_bubble", [10]), ("zbv", [5, 5]))
        for too_early in (False, True)
    ]
    for ranks in zip(*run_on(2, overlap_jobs.train_all, jobs), strict=True):
        assert_same_weights([rank["weights"] for rank in ranks], train_plainly(case))
        assert all("rw" in rank["events"] for rank in ranks)
