"""Training on exactly the log-probabilities that the engine samples with. It needs PyTorch and
transformers."""

from isobatch.training._policy import Policy

__all__ = ["Policy"]
