import warnings
from concurrent.futures import ThreadPoolExecutor

from relood.data.pillow_warnings import ignore_pillow_warnings


def test_ignore_pillow_warnings_restores_filters_after_overlapping_threads():
    expected = list(warnings.filters)
    with ThreadPoolExecutor(1) as executor:
        with ignore_pillow_warnings:
            executor.submit(ignore_pillow_warnings.__enter__).result()
        assert warnings.filters != expected
        executor.submit(ignore_pillow_warnings.__exit__).result()
    assert warnings.filters == expected
