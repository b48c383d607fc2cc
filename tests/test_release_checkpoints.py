"""The methods' checkpoints that a release saved open, and continue as they did then."""

import io
import tarfile
from pathlib import Path

import pytest
import torch
from release import methods

FOLDER = Path(__file__).with_name("release")


@pytest.fixture(scope="module")
def files():
    with tarfile.open(FOLDER / "checkpoints.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@pytest.mark.parametrize("name", methods.METHODS)
def test_a_released_checkpoint_continues_to_the_same_logits(name, files):
    def load(file):
        return torch.load(io.BytesIO(files[file]), weights_only=True)

    method = methods.METHODS[name]()
    method.load_state_dict(load(f"{name}.pt"))
    found, expected = methods.continued(method), load("logits.pt")[name]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
