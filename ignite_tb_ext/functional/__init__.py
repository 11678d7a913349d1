"""The maths behind the observers, as pure functions of tensors."""

from ignite_tb_ext.functional.histograms import Histogram, histogram
from ignite_tb_ext.functional.images import image_grid
from ignite_tb_ext.functional.statistics import gradient_statistics

__all__ = ["Histogram", "gradient_statistics", "histogram", "image_grid"]
