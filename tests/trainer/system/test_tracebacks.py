import os
import sysconfig

import pytest
import torch
from commands import ROOT

from shoal.trainer.system.tracebacks import is_user_code


@pytest.mark.parametrize("name", ["config.py", "models_mine.py", "shoal_runs/net.py"])
def test_a_file_whose_name_only_starts_like_a_source_folder_is_the_users(name):
    assert is_user_code(str(ROOT / name))


def test_python_shoal_and_installed_packages_are_not():
    files = [os.__file__, torch.__file__, ROOT / "models/unet.py", ROOT / "shoal/models/unet.py"]
    assert not any(
        is_user_code(str(file)) for file in [*files, sysconfig.get_path("purelib"), "<string>"]
    )
