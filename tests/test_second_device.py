import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_analysis_runs_on_the_stand_in_for_a_gpu():
    """The stand-in changes torch for its whole process."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("on_second_device.py")]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout[-8000:]
