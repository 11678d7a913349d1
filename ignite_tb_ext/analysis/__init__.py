"""Tools for before and after a run: learning rates, layer tables, predictions and mistakes."""

from ignite_tb_ext.analysis.backbones import cut_model, num_features
from ignite_tb_ext.analysis.classification import ClassificationInterpretation
from ignite_tb_ext.analysis.interpretation import Interpretation
from ignite_tb_ext.analysis.lr_curve import LRCurve
from ignite_tb_ext.analysis.lr_sweep import lr_find
from ignite_tb_ext.analysis.model_summary import LayerSummary, ModelSummary, summary
from ignite_tb_ext.analysis.multi_label import MultiLabelInterpretation
from ignite_tb_ext.analysis.prediction import predict

__all__ = [
    "ClassificationInterpretation",
    "Interpretation",
    "LRCurve",
    "LayerSummary",
    "ModelSummary",
    "MultiLabelInterpretation",
    "cut_model",
    "lr_find",
    "num_features",
    "predict",
    "summary",
]
