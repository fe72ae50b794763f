"""GPT-2's linear layer. It has a module of its own, since Transformers is optional."""

from transformers.pytorch_utils import Conv1D

from sharded_optim.quant.linear import QuantizedLayer


class QuantizedConv1D(QuantizedLayer, Conv1D):
    """The weight keeps its shape, [inputs, outputs], so that whatever saves it or merges an adapter
    into it stays right. Its scales therefore run along the outputs."""

    _has_inputs_in_rows = True
