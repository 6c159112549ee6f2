"""torch's softmax over the last dimension, several times faster where there are few classes."""

from torch import Tensor

FEW_CLASSES = 16  # a CPU fills its vector registers with images then, rather than with classes


def softmax(logits: Tensor, log: bool = False) -> Tensor:
    """Or its logarithm.

    >>> softmax(Tensor([[1, 1], [0, -200]]))
    tensor([[0.5000, 0.5000],
            [1.0000, 0.0000]])
    """
    function = Tensor.log_softmax if log else Tensor.softmax
    if logits.is_cpu and logits.shape[-1] < FEW_CLASSES:
        return function(logits.movedim(-1, 0), 0).movedim(0, -1).contiguous()
    return function(logits, -1)
