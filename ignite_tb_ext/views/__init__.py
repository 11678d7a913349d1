"""Views say how to show a sample."""

from ignite_tb_ext.views.boxes import Boxes
from ignite_tb_ext.views.images import Image
from ignite_tb_ext.views.labels import Label, MultiLabel
from ignite_tb_ext.views.masks import Mask, Overlay
from ignite_tb_ext.views.table import Table
from ignite_tb_ext.views.values import Number, Tabular, Text
from ignite_tb_ext.views.view import View

__all__ = [
    "Boxes",
    "Image",
    "Label",
    "Mask",
    "MultiLabel",
    "Number",
    "Overlay",
    "Table",
    "Tabular",
    "Text",
    "View",
]
