"""The training loop, and the weighted policy gradients that it applies."""
