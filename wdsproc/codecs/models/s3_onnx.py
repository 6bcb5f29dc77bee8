"""Reading S3Tokenizer's tensors out of CosyVoice's ONNX file.

An export gives most tensors names such as `onnx::MatMul_2536`, and stores the matrices transposed. But each
node is named after the module that made it, as in `/blocks.0/attn/query/MatMul`. So a tensor is named here
after the node that reads it. A norm may be one node, or be spelled out in several.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.models.s3_fast import PROJECTION, S3Weights
from wdsproc.core.errors import UsageError, first_line, require

_ENCODER_MODULE = re.compile(r"(conv[12]|blocks\.\d+/(attn_ln|mlp_ln|attn/\w+|mlp/mlp\.\d+))/[^/]+$")
_PROJECTION_MODULE = re.compile(r"quantizer|project_(in|down)")
_DEFAULT_NORM_EPS = 1e-5  # This is ONNX's, for a `LayerNormalization` that states none.
_STEM_CONVS = 2


class OnnxGraph:
    """The graph of S3Tokenizer v2 or v3.

    Attributes:
        layers: The number of layers of the transformer.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._onnx = require("onnx", "s3", "reading CosyVoice's ONNX file")
        model = self._onnx.ModelProto()
        try:
            # `onnx.load` would first copy the whole file into memory.
            model.ParseFromString(np.memmap(path, mode="r").data)
        except Exception as error:  # A damaged file can raise almost anything.
            raise UsageError(f"{path} is not a readable ONNX file: {first_line(error)}") from error
        graph = model.graph
        if any(tensor.external_data for tensor in graph.initializer):
            raise UsageError(
                f"{path} keeps its tensors in other files, which the recipe's hash would not cover: "
                "save it as one file, as CosyVoice does"
            )
        self._nodes = list(graph.node)
        self._constants = self._find_constants(graph)

        # Each layer has one depthwise convolution, which v1 lacks.
        convs = [node for node in self._nodes if node.op_type == "Conv"]
        self.layers = sum(self._get_attribute(node, "group", 1) > 1 for node in convs)
        if not self.layers:
            raise UsageError(
                f"{path} is not S3Tokenizer v2 or v3: pass speech_tokenizer_v2.onnx or "
                "speech_tokenizer_v3.onnx from a model of CosyVoice 2 or 3"
            )

    def read_weights(self) -> S3Weights:
        """Return the tensors under the names of the `s3tokenizer` package, and the epsilon of each norm."""
        self._require_exact_gelus()
        tensors: dict[str, Tensor] = {}
        eps_by_norm = {}
        for node in self._nodes:
            module = _find_module(node)
            for parameter, tensor in self._read_parameters(node, module).items():
                key = f"{module or node.name}.{parameter}"
                if parameter == "eps":
                    eps_by_norm[module] = float(tensor)
                elif key in tensors:
                    refuse(self.path, f"two of its nodes have a tensor for {key}")
                else:
                    tensors[key] = tensor

        for key in tensors:
            if key.endswith("_ln.weight") and key.removesuffix(".weight") not in eps_by_norm:
                refuse(self.path, f"it states no epsilon beside {key}")
        if "encoder.conv1.weight" not in tensors:
            refuse(self.path, "its nodes are not named after their modules, as in /conv1/Conv")
        width = len(tensors["encoder.conv1.weight"])
        return S3Weights(checkpoint=Checkpoint(self.path, tensors), width=width, eps_by_norm=eps_by_norm)

    def _read_parameters(self, node: Any, module: str) -> dict[str, Tensor]:
        """Return the node's share of its module's `weight`, `bias` and `eps`.

        A layer's weights are returned even without a `module`, so that the checkpoint refuses them.
        """
        operator = node.op_type
        if operator in ("Conv", "Gemm", "MatMul", "LayerNormalization"):
            return self._read_layer(node)
        if not module or operator not in ("Add", "Mul"):
            return {}
        constants = [self._read(name) for name in node.input if name in self._constants]
        if len(constants) != 1:
            return {}
        constant = constants[0].flatten()
        is_norm = module.endswith("_ln")
        if len(constant) == 1:
            return {"eps": constant} if is_norm and operator == "Add" else {}
        if operator == "Mul":
            return {"weight": constant} if is_norm else {}
        # The quantizer's other nodes add constants of their own, after its linear layer.
        if module == PROJECTION and not any("MatMul" in name for name in node.input):
            return {}
        return {"bias": constant}

    def _read_layer(self, node: Any) -> dict[str, Tensor]:
        """Return the parameters of a node whose inputs are activations, a weight, and perhaps a bias."""
        names = zip(("weight", "bias"), node.input[1:], strict=False)
        parameters = {parameter: self._read(name) for parameter, name in names if name in self._constants}
        if "weight" not in parameters:  # Attention multiplies activations with each other.
            return {}
        if node.op_type == "LayerNormalization":
            parameters["eps"] = torch.tensor(self._get_attribute(node, "epsilon", _DEFAULT_NORM_EPS))
        elif node.op_type != "Conv":
            if parameters["weight"].squeeze().dim() != 2:  # A product with a vector is no linear layer.
                return {}
            if not self._get_attribute(node, "transB", 0):
                parameters["weight"] = parameters["weight"].mT
        return parameters

    def _require_exact_gelus(self) -> None:
        """Refuse a graph with other activations than a GELU after each convolution and inside each MLP."""
        gelus = 0
        for node in self._nodes:
            is_exact_gelu = (
                node.op_type == "Gelu" and self._get_attribute(node, "approximate", b"none") == b"none"
            )
            if is_exact_gelu or node.op_type == "Erf":
                gelus += 1
        if gelus != _STEM_CONVS + self.layers:
            refuse(self.path, f"it has {gelus} exact GELUs, not {_STEM_CONVS + self.layers}")

    def _find_constants(self, graph: Any) -> dict[str, Any]:
        """Return each stored tensor, still in ONNX's form, by every name under which nodes read it."""
        constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in self._nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = node.attribute[0].t
            # An export stores equal tensors once, and may leave a cast of a weight in the graph.
            elif node.op_type in ("Identity", "Cast") and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
        return constants

    def _read(self, name: str) -> Tensor:
        try:
            return torch.tensor(self._onnx.numpy_helper.to_array(self._constants[name]))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.path} has an unreadable tensor {name}: {first_line(error)}") from error

    def _get_attribute(self, node: Any, name: str, default: Any) -> Any:
        for attribute in node.attribute:
            if attribute.name == name:
                return self._onnx.helper.get_attribute_value(attribute)
        return default


def _find_module(node: Any) -> str:
    """Return the package's name for the module that made this node, or "" if that has no parameters."""
    match = _ENCODER_MODULE.search(node.name)
    if match:
        return "encoder." + match[1].replace("mlp/mlp.", "mlp.").replace("/", ".")
    if _PROJECTION_MODULE.search(node.name):
        return PROJECTION
    return ""
