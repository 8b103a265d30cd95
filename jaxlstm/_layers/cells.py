"""The stack of each cell. A pickled NNX layer holds one, so these classes keep their names."""

from types import ModuleType
from typing import ClassVar

from jaxlstm._cells import gru, lstm
from jaxlstm._layers.stack import Stack


class LSTMStack(Stack):
    cell = "lstm"
    module: ClassVar[ModuleType] = lstm
    container = lstm.LSTMWeights
    carry_fields = "ch"
    model_settings = "use_peepholes", "projection_features", "cell_clip"


class GRUStack(Stack):
    cell = "gru"
    module: ClassVar[ModuleType] = gru
    container = gru.GRUWeights
    carry_fields = "h"
    model_settings = ()
