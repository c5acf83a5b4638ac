"""Self-attention along one image axis, and the residual layer that MedT builds from it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_HEAD_COUNT = 8


class AxialAttention(nn.Module):
    """Each pixel attends to the pixels of its own row.

    With ``max_row_length``, learned encodings r of the offset between two pixels are used, and four
    learned gates weigh the terms: y = Σ softmax(q·k + G_Q q·r_q + G_K k·r_k) (G_V1 v + G_V2 r_v).
    Without it, y = Σ softmax(q·k) v.
    """

    def __init__(self, channels: int, max_row_length: int | None) -> None:
        super().__init__()
        self.heads, self.max_row_length = math.gcd(channels, _MAX_HEAD_COUNT), max_row_length
        value_width = channels // self.heads
        self.widths = [max(1, value_width // 2)] * 2 + [value_width]
        self.projection = _build_pointwise_conv(channels, self.heads * sum(self.widths))
        self.norm = nn.BatchNorm2d(channels)
        if max_row_length:
            encodings = torch.randn(sum(self.widths), 2 * max_row_length - 1) / value_width**0.5
            self.encodings = nn.Parameter(encodings)
            # The encodings start as noise, so their gates start near zero.
            self.gates = nn.Parameter(torch.tensor([0.1, 0.1, 1.0, 0.1]))

    def forward(self, features: Tensor) -> Tensor:
        # Batch, head, channel, row, and the column i that attends to column j
        projected = self.projection(features).unflatten(1, (self.heads, -1))
        query, key, value = projected.split(self.widths, dim=2)
        affinity = torch.einsum("bhcri,bhcrj->bhrij", query, key)
        if self.max_row_length:
            columns = torch.arange(features.shape[3], device=features.device)
            offsets = columns - columns[:, None] + self.max_row_length - 1
            query_encodings, key_encodings, value_encodings = self.encodings[:, offsets].split(
                self.widths
            )
            affinity = affinity + torch.einsum(
                "bhcri,cij->bhrij", query, self.gates[0] * query_encodings
            )
            affinity = affinity + torch.einsum(
                "bhcrj,cij->bhrij", key, self.gates[1] * key_encodings
            )
        weights = affinity.softmax(-1, dtype=affinity.dtype)
        attended = torch.einsum("bhrij,bhcrj->bhcri", weights, value)
        if self.max_row_length:
            positions = torch.einsum("bhrij,cij->bhcri", weights, self.gates[3] * value_encodings)
            attended = self.gates[2] * attended + positions
        return self.norm(attended.flatten(1, 2).contiguous(memory_format=torch.channels_last))


class AxialLayer(nn.Module):
    """Attention down the columns and along the rows, at half the output's width, plus the input."""

    def __init__(
        self, in_channels: int, channels: int, downsamples: bool, max_row_length: int | None
    ) -> None:
        super().__init__()
        self.downsamples, inner_channels = downsamples, channels // 2
        self.narrowing = _build_pointwise_conv(in_channels, inner_channels)
        self.down_columns = AxialAttention(inner_channels, max_row_length)
        self.along_rows = AxialAttention(inner_channels, max_row_length)
        self.widening = _build_pointwise_conv(inner_channels, channels)
        has_equal_channels = in_channels == channels
        self.shortcut = (
            nn.Identity() if has_equal_channels else _build_pointwise_conv(in_channels, channels)
        )

    def forward(self, features: Tensor) -> Tensor:
        inner = functional.relu(self.narrowing(features))
        inner = self.along_rows(self.down_columns(inner.mT).mT)
        if self.downsamples:
            inner, features = (
                functional.avg_pool2d(tensor, 2, ceil_mode=True) for tensor in (inner, features)
            )
        return functional.relu(self.widening(functional.relu(inner)) + self.shortcut(features))


def _build_pointwise_conv(in_channels: int, channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, channels, 1, bias=False), nn.BatchNorm2d(channels))
