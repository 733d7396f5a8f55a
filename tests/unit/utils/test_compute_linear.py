from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from relood.utils.linalg import compute_linear


@given(
    row_count=st.integers(0, 9), input_dim=st.integers(1, 9), output_dim=st.integers(1, 9), is_transposed=st.booleans()
)
def test_compute_linear_matches_matmul_with_and_without_onednn(row_count, input_dim, output_dim, is_transposed):
    torch.manual_seed(0)
    inputs = torch.randn(row_count, input_dim)
    weight = torch.randn(output_dim, input_dim)
    strided_bias = torch.randn(2 * output_dim)[::2]
    if is_transposed:
        inputs, weight = inputs.T.contiguous().T, weight.T.contiguous().T
    expected = inputs @ weight.T + strided_bias
    torch.testing.assert_close(compute_linear(inputs, weight, strided_bias), expected)
    with mock.patch("relood.utils.linalg._ONEDNN_LINEAR", None):  # a torch build without the private operator
        torch.testing.assert_close(compute_linear(inputs, weight, strided_bias), expected)
