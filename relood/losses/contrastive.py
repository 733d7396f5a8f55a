"""The contrastive loss of SimCLR (NT-Xent, Chen et al. 2020) and of SupCon (Khosla et al. 2020)."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from relood.errors import require


class Contrastive(nn.Module):
    """Contrastive loss whose positives are the embeddings with the same group id.

    With one group for each image this is NT-Xent, and with one for each class it is SupCon. In distributed training,
    each embedding is compared with those of all ranks, which must have equal batch sizes.

    Args:
        temperature: Divisor of the cosine similarities.

    Raises:
        UserError: If `temperature` is not positive.
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        require(temperature > 0, f"The contrastive loss's `temperature` must be above 0, got {temperature}.")
        self.temperature = temperature

    def forward(self, embeddings: Tensor, groups: Tensor) -> Tensor:
        """Compute the mean loss over this rank's embeddings, in float32.

        Args:
            embeddings: Unnormalized embeddings of shape (n, embedding_dim).
            groups: Integer group ids of shape (n,).

        Returns:
            The scalar loss. An embedding without a positive contributes 0.
        """
        with torch.autocast(embeddings.device.type, enabled=False):
            anchors = F.normalize(embeddings.float(), dim=1)
            if dist.is_available() and dist.is_initialized():
                candidates = _AllGatherWithGradient.apply(anchors)
                candidate_groups = _AllGatherWithGradient.apply(groups)
                rank_offset = dist.get_rank() * len(anchors)
            else:
                candidates = anchors
                candidate_groups = groups
                rank_offset = 0

            candidate_indices = torch.arange(len(candidates), device=candidates.device)
            anchor_indices = candidate_indices[rank_offset : rank_offset + len(anchors)]
            is_self = anchor_indices[:, None] == candidate_indices
            is_positive = (groups[:, None] == candidate_groups) & ~is_self

            logits = anchors @ candidates.T / self.temperature
            log_probabilities = logits.masked_fill(is_self, -torch.inf).log_softmax(1)
            positive_counts = is_positive.sum(1).clamp(min=1)
            return -(log_probabilities.where(is_positive, 0).sum(1) / positive_counts).mean()


class _AllGatherWithGradient(torch.autograd.Function):
    """Concatenates the tensors of all ranks. Each rank's gradient is summed over the losses of all ranks."""

    @staticmethod
    def forward(_: object, tensor: Tensor) -> Tensor:
        gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, tensor.contiguous())
        return torch.cat(gathered)

    @staticmethod
    def backward(_: object, *gradients: Tensor) -> Tensor:
        gradient = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]
