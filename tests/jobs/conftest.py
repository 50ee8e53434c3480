import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("project") / "train.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
