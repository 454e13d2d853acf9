"""What capturing a CUDA graph needs beyond `torch.cuda`."""

import torch


def forget_cublas_workspaces() -> None:
    """The next product on each stream allocates a new one, which during a capture is in the graph's own memory."""
    torch._C._cuda_clearCublasWorkspaces()
