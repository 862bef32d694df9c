import pytest
import torch

from pgkq_protos.descent import Adam, Sgd, descend

PAIRS = {
    "adam": (lambda p: Adam(p, 0.1, eps=1e-3), lambda p: torch.optim.Adam(p, 0.1, eps=1e-3)),
    "adamw": (
        lambda p: Adam(p, 0.1, (0.8, 0.9), decay=0.3),
        lambda p: torch.optim.AdamW(p, 0.1, (0.8, 0.9), weight_decay=0.3),
    ),
    "sgd": (lambda p: Sgd(p, 0.1), lambda p: torch.optim.SGD(p, 0.1)),
    "nesterov": (
        lambda p: Sgd(p, 0.1, 0.9),
        lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True),
    ),
}


@pytest.mark.parametrize("kind", PAIRS)
def test_steps_equal_torchs_own_whatever_the_gradients_layout(kind):
    def parameters():
        return [torch.arange(6.0).reshape(2, 3).requires_grad_(), torch.ones(4, requires_grad=True)]

    def loss(matrix, vector):
        """The first gradient comes out transposed, and the second with a stride of zero."""
        return (matrix.T * torch.arange(6.0).reshape(3, 2)).sin().sum() + vector.sum()

    ours, theirs = parameters(), parameters()
    optimiser, reference = PAIRS[kind][0](ours), PAIRS[kind][1](theirs)
    for _ in range(3):
        descend(loss(*ours), optimiser)
        reference.zero_grad()
        loss(*theirs).backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)
