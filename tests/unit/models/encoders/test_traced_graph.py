import pytest

from relood import UserError
from relood.models.encoders.traced_graph import TracedGraph


@pytest.mark.parametrize("operator", ["from_file.default", "save.default", "__class__.__init__", "eval"])
def test_traced_graph_rejects_operator_outside_core_set(operator):
    with pytest.raises(UserError, match=f"{operator} .*core tensor operations"):
        TracedGraph({"tensors": {}, "steps": [{"name": "0", "op": operator, "args": [], "kwargs": {}}]})
