"""Features and targets, which encode raw values as arrays and decode outputs into predictions.

Exports include this package, so it must not import torch. An export replaces this file with one that
imports only its model's classes, so code that exports include must import from the submodules.
"""

from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable, EncodedInputs, RaggedArray, hash_contents
from zoo.preprocessing.data_spec import DataSpec
from zoo.preprocessing.features.base import ColumnSchema, Feature
from zoo.preprocessing.features.columns import Columns
from zoo.preprocessing.features.ensemble import EnsembleInputs
from zoo.preprocessing.features.images import Images
from zoo.preprocessing.features.mixed import Mixed
from zoo.preprocessing.features.series import Series
from zoo.preprocessing.features.source_text import PretrainedSourceText
from zoo.preprocessing.features.text import PretrainedText, Text
from zoo.preprocessing.prediction_columns import PredictionColumns, to_json_rows, to_json_values, to_rows
from zoo.preprocessing.serialization import Serializable
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.categorical import CategoricalTarget
from zoo.preprocessing.targets.classes import ClassTarget
from zoo.preprocessing.targets.forecast import ForecastTarget
from zoo.preprocessing.targets.labels import MultiLabelTarget
from zoo.preprocessing.targets.multi_numeric import MultiNumericTarget
from zoo.preprocessing.targets.numeric import NumericTarget
from zoo.preprocessing.targets.text import PretrainedTextTarget, TextTarget

__all__ = [
    "BatchIndexable",
    "CategoricalTarget",
    "ClassTarget",
    "ColumnSchema",
    "Columns",
    "DataSpec",
    "EncodedInputs",
    "EnsembleInputs",
    "Feature",
    "ForecastTarget",
    "Images",
    "Mixed",
    "MultiLabelTarget",
    "MultiNumericTarget",
    "NumericTarget",
    "PredictionColumns",
    "PredictionOptions",
    "PretrainedSourceText",
    "PretrainedText",
    "PretrainedTextTarget",
    "RaggedArray",
    "Serializable",
    "Series",
    "Target",
    "Text",
    "TextTarget",
    "hash_contents",
    "to_json_rows",
    "to_json_values",
    "to_rows",
]
