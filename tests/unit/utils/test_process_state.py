import logging
import signal

import torch

from relood.utils.process_state import preserve_process_state, set_log_level


def test_set_log_level_restores_level():
    logger = logging.getLogger("test_process_state")
    with set_log_level(logging.ERROR, logger.name):
        assert logger.level == logging.ERROR
    assert logger.level == logging.NOTSET


def test_preserve_process_state_restores_sigterm_handler():
    expected = signal.getsignal(signal.SIGTERM)
    with preserve_process_state():
        signal.signal(signal.SIGTERM, lambda *_: None)
    assert signal.getsignal(signal.SIGTERM) == expected


def test_preserve_process_state_restores_generator_and_flags():
    expected_state, expected_benchmark = torch.get_rng_state(), torch.backends.cudnn.benchmark
    with preserve_process_state():
        torch.manual_seed(123)
        torch.backends.cudnn.benchmark = not expected_benchmark
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert torch.backends.cudnn.benchmark == expected_benchmark
