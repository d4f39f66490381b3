"""A real photograph for tests, read where a package has installed it."""

import os
import sys
from pathlib import Path

import pytest


def photograph():
    """GPUFUSE_TEST_PHOTO, an RGB PNG; else scikit-image's astronaut, from Debian or from pip."""
    if given := os.environ.get("GPUFUSE_TEST_PHOTO"):
        return Path(given).resolve()
    for folder in "/usr/lib/python3/dist-packages", *sys.path:
        if (path := Path(folder, "skimage/data/astronaut.png")).exists():
            return path
    return pytest.fail("install scikit-image, or set GPUFUSE_TEST_PHOTO")
