"""Policies as a user of RLlib would write them."""

import torch
from ray.rllib.core.rl_module.torch import TorchRLModule


class Small(TorchRLModule):
    def setup(self):
        width = self.model_config.get("width", 8)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(self.observation_space.shape[0], width),
            torch.nn.Tanh(),
            torch.nn.Dropout(0.5),
            torch.nn.Linear(width, self.model_config.get("outputs", 2)),
        )

    def _forward(self, batch, **kwargs):
        outputs = self.layers(batch["obs"])
        # In ONNX, hstack has graphs inside the graph.
        return {"action_dist_inputs": torch.hstack([outputs[:, :1], outputs[:, 1:]])}


class Nested(TorchRLModule):
    """For `Spaces`. Its logits are the raw values that it was given."""

    def setup(self):
        self.gain = torch.nn.Parameter(torch.ones(()))

    def _forward(self, batch, **kwargs):
        grid, (sign, bits) = batch["obs"]["grid"], batch["obs"]["pair"]
        return {"action_dist_inputs": self.gain * torch.stack([grid[:, 1, 2], sign, bits[:, 1]], 1)}
