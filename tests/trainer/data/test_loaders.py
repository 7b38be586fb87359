import pytest
from configs import checked

from shoal.trainer.data.loaders import open_data

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_subsets_own_collate_function_outlasts_the_hold_out():
    data = open_data(checked("data._target_=users.collated_subset"))
    assert (next(iter(data.train)), next(iter(data.val))) == ("9 samples", "1 samples")
