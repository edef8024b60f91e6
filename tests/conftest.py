import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_traces():
    """The folder of public traces and reference counts that docs/results.md describes."""
    folder = os.environ.get("WAKMAN_TRACES")
    if not folder:
        pytest.skip("WAKMAN_TRACES does not name the folder of public traces")
    return Path(folder)
