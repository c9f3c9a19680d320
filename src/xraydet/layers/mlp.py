"""Multilayer perceptrons."""

from itertools import pairwise

from torch import nn


class MLP(nn.Sequential):
    """Linear layers with an activation between them and none after the last.

    Args:
        *dims: The input size, the hidden sizes and the output size.
        activation: The class of the activation.
        bias: Whether the linear layers have a bias.
    """

    def __init__(self, *dims: int, activation: type[nn.Module] = nn.ReLU, bias: bool = True) -> None:
        super().__init__()
        for index, (in_features, out_features) in enumerate(pairwise(dims)):
            if index > 0:
                self.append(activation())
            self.append(nn.Linear(in_features, out_features, bias=bias))

    def get_linear_layers(self) -> list[nn.Linear]:
        return [layer for layer in self if isinstance(layer, nn.Linear)]
