"""The baselines of the `gpu` part, in plain PyTorch: ReSeND's published pipeline, and a tuned evaluation loop."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchvision
from sklearn.metrics import roc_auc_score
from timm.models.vision_transformer import Block
from timm.optim import Lars
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler
from torchvision import datasets, transforms

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PAIRS_PER_BATCH = 256
PUBLISHED_AUGMENTATION = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, (0.8, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.1)], 0.5),
        transforms.RandomGrayscale(0.1),
        transforms.ToTensor(),
        transforms.Normalize(_MEAN, _STD),
    ]
)


class _RandomPairs(Dataset):
    def __init__(self, directory: Path) -> None:
        self.images = datasets.ImageFolder(directory, PUBLISHED_AUGMENTATION)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, float]:
        (first, first_label), (second, second_label) = self.images[index], self.images[torch.randint(len(self), ())]
        return first, second, 1.0 if first_label == second_label else -1.0


class _PublishedNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = torchvision.models.resnet18()
        self.encoder.fc = nn.Linear(512, 768)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, 768))
        self.blocks = nn.Sequential(*(Block(768, 12, qkv_bias=True) for _ in range(4)), nn.LayerNorm(768))
        self.output = nn.Sequential(nn.Linear(768, 256), nn.ReLU(), nn.Linear(256, 1, bias=False))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        tokens = torch.stack([self.encoder(first), self.encoder(second)], 1)
        return self.output(self.blocks(torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], 1))[:, 0])[:, 0]


def measure_published_training(directory: Path, worker_count: int, device: torch.device) -> float:
    """Return images/s for one GPU's part of the published recipe, in float32 from full-size files."""
    pairs, network = _RandomPairs(directory), _PublishedNetwork().to(device)
    optimizer = Lars(network.parameters(), 0.008, 0.9, weight_decay=5e-4, always_adapt=True)
    # Workers deliver in rounds, so whole rounds are timed. The last keeps them all busy until the timing ends.
    warmup_count, timed_count, trailing_count = 3 * worker_count, 4 * worker_count, 2 * worker_count
    sampler = RandomSampler(pairs, True, (warmup_count + timed_count + trailing_count) * _PAIRS_PER_BATCH)
    loader = _create_loader(pairs, _PAIRS_PER_BATCH, worker_count, sampler=sampler)
    times = []
    for _, batch in zip(range(warmup_count + timed_count), loader, strict=False):
        first, second, labels = (part.to(device, non_blocking=True) for part in batch)
        loss = (2 * (10 * network(first, second)).sigmoid() - 1 - labels).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter())
    return 2 * _PAIRS_PER_BATCH * timed_count / (times[-1] - times[warmup_count - 1])


@torch.inference_mode()
def evaluate_with_plain_loop(
    architecture: str, support: Path, test: Path, worker_count: int, device: torch.device
) -> float:
    """Return the nearest class mean's AUROC: bfloat16, channels last, uint8 transfers, and no wait between batches."""
    network = timm.create_model(architecture, num_classes=0, **get_size_options(architecture))
    network = network.eval().to(device, torch.bfloat16, memory_format=torch.channels_last)
    transform = transforms.Compose([transforms.Resize((224, 224)), np.array])
    support_set, test_set = (datasets.ImageFolder(directory, transform) for directory in (support, test))
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (_MEAN, _STD))

    def encode_batches() -> Iterator[Tensor]:
        for pixels, _ in _create_loader(ConcatDataset([support_set, test_set]), 128, worker_count):
            yield network(((pixels.to(device, non_blocking=True).permute(0, 3, 1, 2) - mean) / std).bfloat16())

    support_features, test_features = torch.cat(list(encode_batches())).float().split([len(support_set), len(test_set)])
    membership = F.one_hot(torch.tensor(support_set.targets, device=device)).float()
    class_means = membership.T @ support_features / membership.sum(0)[:, None]
    is_known = np.isin(test_set.classes, support_set.classes)[test_set.targets]
    return roc_auc_score(is_known, -torch.cdist(test_features, class_means).amin(1).cpu())


def get_size_options(architecture: str) -> dict[str, int]:
    return {"img_size": 224} if architecture.startswith("vit") else {}


def _create_loader(dataset: Dataset, batch_size: int, worker_count: int, **options: object) -> DataLoader:
    return DataLoader(
        dataset, batch_size, num_workers=worker_count, pin_memory=True, multiprocessing_context="fork", **options
    )
