import copy

import pytest
import torch
from timm.optim import Lars
from torch.utils._python_dispatch import TorchDispatchMode

from relood.training import OptimizerConfig, PairModule


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += 1
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("decay_vectors", [False, True])
def test_lars_matches_timm_single_tensor_loop(nesterov, decay_vectors):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2))
    reference = copy.deepcopy(network)
    initial_weight = network[0].weight.detach().clone()
    config = OptimizerConfig(lr=0.5, warmup=0, nesterov=nesterov, decay_vectors=decay_vectors)
    groups = [
        {"params": [parameter], "weight_decay": 5e-4 if decay_vectors or parameter.ndim > 1 else 0}
        for parameter in reference.parameters()
    ]
    optimizers = {
        network: config.build(network, network[0], total_steps=5)["optimizer"],
        reference: Lars(groups, 0.5, 0.9, nesterov=nesterov, always_adapt=decay_vectors, foreach=False),
    }
    for inputs in torch.randn(5, 6, 4):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=1e-6, atol=1e-7)
    assert (network[0].weight - initial_weight).abs().max() > 1e-3


def test_lars_step_follows_published_update_for_bias():
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2)
    initial_bias = layer.bias.detach().clone()
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = OptimizerConfig(warmup=0).build(layer, layer, total_steps=10)["optimizer"]
    optimizer.step()
    trust_ratio = 0.001 * initial_bias.norm() / (2**0.5 + 5e-4 * initial_bias.norm())
    expected_update = 0.008 * trust_ratio * (1 + 5e-4 * initial_bias)
    torch.testing.assert_close(initial_bias - layer.bias, expected_update, rtol=0.03, atol=0)


def test_lars_step_of_published_network_has_under_100_operations():
    module = PairModule(pretrained=False).to("meta")
    optimizer = module.optimizer_config.build(module, module.model.encoder, total_steps=10)["optimizer"]
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()  # the first one creates the momentum buffers
    with OperationCounter() as counter:
        optimizer.step()
    assert len(optimizer.state) == 116 and 0 < counter.count < 100
