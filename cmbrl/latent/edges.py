"""The fixed convolutional layer with which the default encoder reads small images.

The filters are those that the first layer of a trained network tends to find. Being fixed, they
cannot learn a shortcut or a wrong label, and need no training.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    adaptive_avg_pool2d,
    affine_grid,
    conv2d,
    grid_sample,
    normalize,
    pad,
)

from cmbrl.utils.privacy import MIN_PEOPLE

MIN_SIDE, MAX_SIDE = 8, 32
"""A larger image is first reduced to the second size."""
ORIENTATIONS, CELLS = 8, 7
POOLING_WIDTH = 0.7
"""The standard deviation of a cell's Gaussian window, in cells."""
GREY_SIDE, CHROMA_SIDE = 16, 8
PIXEL_SHARE = 0.2
"""The pixels' share of the features' variance. The edges have the rest."""
WARP, SHIFT = 0.12, 0.03
"""The standard deviations of a random affine map's entries, and of its shift in sides."""


def is_picture(height: int, width: int) -> bool:
    """Whether a square grid of cells suits that shape, as it does not a long strip of signals."""
    return max(MIN_SIDE, max(height, width) / 2) <= min(height, width)


def darkest(x: Tensor) -> Tensor:
    """Find where centring has put black in each pixel: the lowest value that five images reach."""
    return x.topk(min(MIN_PEOPLE, len(x)), 0, largest=False).values[-1]


class EdgeFeatures(nn.Module):
    """Describes an image by its oriented edges, pooled over small shifts, and by its pixels.

    The edges are those of its brightness, and have unit length, as in a histogram of oriented
    gradients (Dalal and Triggs, 2005). So a shape has the same ones in every colour and contrast.
    """

    black: Tensor
    """Where centring has put black, in each channel and pixel."""
    centre: Tensor
    scale: Tensor
    filters: Tensor
    row_windows: Tensor
    column_windows: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.register_buffer("black", torch.zeros(shape))
        self.register_buffer("filters", _filters(), persistent=False)
        for name, side in zip(("row_windows", "column_windows"), shape[1:], strict=True):
            self.register_buffer(name, _windows(min(side, MAX_SIDE)), persistent=False)
        self.count = sum(part.shape[1] for part in self._parts(self.black.view(1, -1)))
        self.register_buffer("centre", torch.zeros(self.count))
        self.register_buffer("scale", torch.ones(self.count))

    def start_from(self, x: Tensor) -> None:
        """Centre the features of these images, and give them a mean variance of 1."""
        self.black.copy_(darkest(x).view_as(self.black))
        chunks = zip(*(self._parts(chunk) for chunk in x.split(1_024)), strict=True)
        parts = [torch.cat(own) for own in chunks]
        scales = [
            (share * self.count / (part.var(0, correction=0).sum() + 1e-6))
            .sqrt()
            .expand_as(part[0])
            for part, share in zip(parts, (1 - PIXEL_SHARE, PIXEL_SHARE), strict=True)
        ]
        self.centre.copy_(torch.cat(parts, 1).mean(0))
        self.scale.copy_(torch.cat(scales))

    def forward(self, x: Tensor) -> Tensor:
        chunks = [torch.cat(self._parts(chunk), 1) for chunk in x.split(256)]  # They fit the cache.
        return (torch.cat(chunks) - self.centre) * self.scale

    def steadying(self, x: Tensor, directions: int, generator: torch.Generator) -> Tensor:
        """Find the linear map that damps the features which small shifts and warps disturb.

        It whitens their covariance under those changes, plus its mean over that many directions.
        """
        images = x.unflatten(1, self.black.shape) - self.black
        first, second = (self((_warped(images, generator) + self.black).flatten(1)) for _ in "12")
        variances, axes = torch.linalg.eigh((first - second).T.cov(correction=0).double())
        variances = variances.clamp(min=0) / (variances.sum() / directions + 1e-6)
        return (axes * (1 + variances).rsqrt()).float()

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        images = _reduced(x.unflatten(1, self.black.shape) - self.black, MAX_SIDE)
        grey = images.mean(1, keepdim=True)
        # Each channel is a multiple of the grey image, its tint, plus the colours that vary in it.
        energy = grey.square().sum((2, 3), keepdim=True)
        tint = ((images - grey) * grey).sum((2, 3), keepdim=True) / (energy + 1e-6)
        chroma = images - grey - tint * grey
        pixels = [_reduced(grey, GREY_SIDE, keep_length=True)]
        if len(self.black) > 1:
            # A tint counts as much as a change of that size in an image of average brightness.
            length = self.black.mean(0).square().mean().sqrt() * math.prod(grey.shape[2:]) ** 0.5
            pixels += [tint * length, _reduced(chroma, CHROMA_SIDE, keep_length=True)]
        return self._edges(grey), torch.cat([part.flatten(1) for part in pixels], 1)

    def _edges(self, grey: Tensor) -> Tensor:
        responses = conv2d(pad(grey, (1, 1, 1, 1), "replicate"), self.filters).relu_()
        pooled = self.row_windows.T @ (responses @ self.column_windows)
        return normalize(pooled.flatten(1).sqrt())


def _reduced(images: Tensor, side: int, keep_length: bool = False) -> Tensor:
    """Average the pixels down to at most that side. `keep_length` keeps a smooth image's norm."""
    height, width = images.shape[2:]
    if max(height, width) <= side:
        return images
    small = adaptive_avg_pool2d(images, (min(height, side), min(width, side)))
    return small * (height * width / math.prod(small.shape[2:])) ** 0.5 if keep_length else small


def _warped(images: Tensor, generator: torch.Generator) -> Tensor:
    """Shift, turn, stretch and shear each image a little."""
    spread = torch.tensor([WARP, WARP, 2 * SHIFT])  # The grid's side is 2.
    maps = torch.eye(2, 3) + spread * torch.randn(len(images), 2, 3, generator=generator)
    grid = affine_grid(maps, list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)


def _filters() -> Tensor:
    """Give the 2 x 2 difference along each orientation, as the weights of a convolution."""
    angles = torch.arange(ORIENTATIONS).view(-1, 1, 1, 1) * (2 * math.pi / ORIENTATIONS)
    across = torch.tensor([[-1.0, 1], [-1, 1]])
    return angles.cos() * across + angles.sin() * across.T


def _windows(side: int) -> Tensor:
    """Give each border between pixels its weight in each cell, as (side + 1, CELLS)."""
    distances = torch.linspace(0, CELLS, side + 1)[:, None] - (torch.arange(CELLS) + 0.5)
    return (-0.5 * (distances / POOLING_WIDTH) ** 2).exp()
