"""Dynamo does trace here, but a backend that only records its graphs replaces Inductor, which takes minutes."""

import functools
import logging

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import relood
from relood.losses import PAIR_LOSSES
from relood.training import compilation
from relood.training.config import TrainingConfig
from tests.helpers.fake_cuda import fake_cuda


class DataDependentLoss(torch.nn.Module):
    def forward(self, scores, labels):
        return scores.square().mean() if scores.mean() > 0 else (scores - labels).square().mean()


@pytest.fixture
def use_backend(monkeypatch):
    torch._dynamo.reset()
    return lambda backend: monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


@pytest.fixture
def graphs(use_backend):
    recorded = []
    use_backend(lambda graph, inputs: recorded.append(graph) or graph.forward)
    return recorded


@pytest.fixture
def compiler():
    """A compiler in the state that it has during training."""
    compiler = compilation.StepCompiler(enabled=True)
    compiler._is_active = True
    return compiler


@pytest.fixture
def train_weights(train, tmp_path):
    """A function that trains in `tmp_path / out`, with validations between the steps, and returns the weights."""

    def run_training(out, overrides, preset="resend-batch"):
        defaults = {"trainer.val_check_interval": 2}
        if preset == "resend-batch":
            defaults |= {"model.head.depth": 2, "data.pairs_per_step": 40}
        train(defaults | overrides, out, preset)
        return relood.load_model(tmp_path / out).state_dict()

    return run_training


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"data.pairs_per_step": 250, "data.augment_on": "device"},
        {"data.pairing": "independent", "data.pairs_per_step": 17},
        {"model.replay": 32},
    ],
    ids=["uneven-batch-pairs", "uneven-independent-pairs", "replay"],
)
def test_pair_step_compiles_to_two_graphs_and_trains_as_eager(
    train_weights, graphs, write_class_images, tmp_path, caplog, overrides
):
    for size in (1, 2, 3, 5, 9):
        write_class_images(tmp_path / "long-tailed", [f"a{size}", f"b{size}"], count=size)
    overrides = overrides | {"data.root": tmp_path / "long-tailed"}
    expected = train_weights("eager", overrides)
    assert not graphs
    torch.testing.assert_close(train_weights("compiled", overrides | {"model.compile": True}), expected)
    assert len(graphs) == 2 and "Cannot compile" not in caplog.text


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_pair_loss_compiles_without_graph_break(graphs, name):
    loss = PAIR_LOSSES[name]()
    labels = torch.tensor([1.0, -1.0, -1.0])
    scores = torch.linspace(-1, 1, 3 * loss.outputs).view(3, -1).squeeze(1)
    assert torch.compile(loss, fullgraph=True)(scores, labels) == loss(scores, labels) and len(graphs) == 1


def test_config_of_loss_without_options_is_unchanged_after_compiling(graphs):
    torch.compile(torch.nn.Linear(1, 1))(torch.ones(1))
    assert TrainingConfig("demo").values["model"]["loss"] == {"class_path": "relood.losses.BCE"}


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cutmix", "supcsi"])
def test_baseline_encoder_compiles_to_one_graph(train_weights, graphs, preset):
    train_weights("run", {"model.compile": True, "trainer.max_steps": 3}, preset)
    assert len(graphs) == 1


@pytest.mark.slow
def test_graph_break_leaves_only_that_part_uncompiled(train_weights, graphs, caplog):
    overrides = {"model.loss": f"{__name__}.DataDependentLoss"}
    torch.testing.assert_close(
        train_weights("compiled", overrides | {"model.compile": True}), train_weights("eager", overrides)
    )
    assert len(graphs) == 1 and caplog.text.count("Cannot compile compute_pair_loss") == 1


@pytest.mark.parametrize("failing_pass", ["fw_compiler", "bw_compiler"])
def test_compiler_failure_falls_back_before_any_side_effect(compiler, use_backend, caplog, failing_pass):
    def fail_to_compile(graph, inputs):
        raise OSError("no C++ compiler")

    use_backend(aot_autograd(**{"fw_compiler": lambda graph, inputs: graph.forward, failing_pass: fail_to_compile}))
    layer = torch.nn.BatchNorm1d(2)
    for _ in range(2):
        compiler.run(layer, torch.eye(2)).sum().backward()
    assert layer.num_batches_tracked == 2 and layer.bias.grad.tolist() == [4, 4]
    assert caplog.text.count("Cannot compile BatchNorm1d") == 1 and "no C++ compiler" in caplog.text


@pytest.mark.parametrize(("is_training", "graph_count"), [(True, 0), (False, 1)])
def test_synchronized_batch_norm_is_compiled_only_with_frozen_statistics(compiler, graphs, is_training, graph_count):
    network = torch.nn.Sequential(torch.nn.SyncBatchNorm(2))
    compiler.run(network.train(is_training), torch.eye(2))
    assert len(graphs) == graph_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accelerator", "steps", "expected"), [("auto", 3, True), ("auto", 2, False), ("cpu", 3, False)]
)
def test_compile_defaults_to_long_cuda_runs(train_weights, monkeypatch, accelerator, steps, expected):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    monkeypatch.setattr(compilation, "_MIN_BATCHES_TO_COMPILE", 3)
    overrides = {"trainer.accelerator": accelerator, "trainer.max_steps": steps, "trainer.limit_val_batches": 0}
    with fake_cuda():
        train_weights("run", overrides | {"trainer.precision": 32, "data.workers": 0})
    assert bool(compiled) == expected


@pytest.mark.slow
def test_compile_and_augment_on_may_change_on_resume(train_weights, graphs):
    expected = train_weights("uninterrupted", {})
    train_weights("resumed", {"trainer.max_steps": 2, "data.augment_on": "host"})
    torch.testing.assert_close(train_weights("resumed", {"model.compile": True, "data.augment_on": "device"}), expected)
    assert graphs


@pytest.mark.gpu
def test_inductor_trains_as_eager_on_gpu(train_weights, caplog):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    caplog.set_level(logging.INFO)
    overrides = {"trainer.accelerator": "cuda", "trainer.precision": 32, "data.workers": 2}
    compiled = train_weights("compiled", overrides | {"model.compile": True})
    torch.testing.assert_close(compiled, train_weights("eager", overrides), atol=1e-3, rtol=0.02)
    assert "Compiling" in caplog.text and "Cannot compile" not in caplog.text
