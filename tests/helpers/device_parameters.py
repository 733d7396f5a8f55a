"""Parameters that run one test on the fake CUDA device and on a real one."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.helpers.fake_cuda import fake_cuda

GPU_DEVICES = ["fake cuda", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def use_device(name):
    """Yield the torch device type for "cpu" or one of `GPU_DEVICES`."""
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    with fake_cuda() if name == "fake cuda" else nullcontext():
        yield name.removeprefix("fake ")
