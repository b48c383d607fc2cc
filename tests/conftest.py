from pathlib import Path

import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption("--golden-dir", type=Path, default=Path(__file__).parent / "golden")
    parser.addoption("--golden-seed", type=int, default=0, help="fixture seed of those traces")


@pytest.fixture
def seed(request):
    """The fixture seed that the golden traces were recorded with."""
    return request.config.getoption("--golden-seed")


@pytest.fixture
def trace(request):
    """Loads a golden trace by name."""
    return lambda case: np.load(request.config.getoption("--golden-dir") / f"{case}.npz")
