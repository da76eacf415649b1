"""Plots and small pictures of inputs, as data URLs. No user's text is drawn into them."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.inputs.images.decode import UnreadableImage, decode, file_bytes
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.nn.training import Curve

BLUE, GREY, ORANGE = "#2563a8", "#a3abb5", "#c2571a"
THUMBNAIL = (96, 96)


class Picture(NamedTuple):
    url: str
    caption: str = ""


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _data_url(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def plot_url(axes: Axes, in_percent: str = "") -> str:
    """Encode the figure of these axes. `in_percent` names the axes, x or y, that show shares."""
    for name in in_percent:
        getattr(axes, f"{name}axis").set_major_formatter(PercentFormatter(1))
    assert isinstance(axes.figure, Figure)
    return _data_url(png(axes.figure))


def new_plot(size: tuple[float, float], x: str, y: str, left: float = 0.7) -> Axes:
    """Make a small plot with the labels `x` and `y`. Its size and left margin are in inches."""
    width, height = size
    bottom = 0.5 if x else 0.3
    return _add_axes(Figure(size), (left, bottom, width - left - 0.2, height - bottom - 0.15), x, y)


def _add_axes(figure: Figure, box: tuple[float, float, float, float], x: str, y: str) -> Axes:
    """Add axes whose lower left corner, width and height are the `box`, in inches.

    Every position is fixed, since an automatic layout takes longer than the drawing.
    """
    axes = figure.add_axes(tuple(np.divide(box, np.tile(figure.get_size_inches(), 2))))
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9, va="top")
    axes.xaxis.set_label_coords(0.5, -0.26 / box[3])
    axes.yaxis.set_label_coords((0.04 - box[0]) / box[2], 0.5)
    axes.set_title("", y=1)  # Or Matplotlib looks for a place for the title, even an empty one.
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    return axes


def losses_plot(curves: dict[str, Curve]) -> str:
    """Draw a panel for each loss of each curve, three to a row."""
    panels = [
        (f"{name}\n{str(loss).replace('_', ' ')}", values)
        for name, curve in curves.items()
        if curve
        for loss, values in pd.DataFrame(curve).set_index("step").items()
    ]
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure((2.6 * columns, 2.2 * rows))
    for number, (title, values) in enumerate(panels):
        row, column = divmod(number, columns)
        box = (2.6 * column + 0.65, 2.2 * (rows - 1 - row) + 0.5, 1.75, 1.2)
        axes = _add_axes(figure, box, "step", "")
        axes.plot(values, color=BLUE, marker="." if len(values) < 5 else None)
        axes.set_title(title, fontsize=9, y=1, pad=10)
        axes.locator_params(nbins=4, steps=[1, 2, 5, 10])
    return _data_url(png(figure))


def pixel_pictures(preprocessing: Preprocessing, x: Tensor, reference: Tensor) -> list[Picture]:
    """Draw scaled rows of pixels, with the range of the `reference` rows as black and white."""
    undo, shape = preprocessing.scaler.undo, preprocessing.reader.image_shape or []
    low, high = undo(torch.stack(reference.aminmax(dim=0))).aminmax()
    images = (undo(x) - low) / (high - low).clamp(min=1e-12)
    return [Picture(_image_url(image.view(shape), "png")) for image in images]


def thumbnails(paths: list[str]) -> list[Picture]:
    pictures = []
    for path in paths:
        try:
            url = _image_url(decode(file_bytes(path), THUMBNAIL), "jpeg")
        except UnreadableImage:  # It was moved after it was read.
            continue
        pictures.append(Picture(url, "/".join(Path(path).parts[-3:])[:200]))
    return pictures


def _image_url(image: Tensor, kind: str) -> str:
    """Encode one channel as grey, and the first three of several as red, green and blue."""
    rgb = image.expand(3, -1, -1) if len(image) == 1 else pad(image, (0, 0, 0, 0, 0, 1))[:3]
    pixels = (255 * rgb.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return _data_url(buffer.getvalue(), kind)
