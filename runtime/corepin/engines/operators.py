"""The ONNX operators that each inexact backend may be given, named as `graph.eligibility.entry_of` names them.

An entry is earned by passing tests/runtime/engines/test_operators.py, which refuses one that it has no case for.
"""


def _entries(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON = _entries(
    """
    Abs Add AveragePool AveragePool:count_include_pad=1 BatchNormalization Cast Clip Concat ConstantOfShape Conv
    Conv:auto_pad=SAME_UPPER Conv:auto_pad=VALID ConvTranspose DepthToSpace DepthToSpace:mode=CRD Div Elu Equal Erf
    Expand Flatten Gather Gelu Gelu:approximate=tanh Gemm GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity
    InstanceNormalization IsNaN LayerNormalization LeakyRelu LogSoftmax MatMul Max MaxPool MaxPool:ceil_mode=1 Min Mul
    Neg Not PRelu Pad Pad:mode=reflect Pow Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    Reshape:allowzero=1 Resize:coordinate_transformation_mode=asymmetric:nearest_mode=floor Resize:mode=linear Shape
    Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where
    """
)
OPENVINO = _COMMON | _entries("DequantizeLinear QuantizeLinear")
MNN = _COMMON
MINDSPORE_LITE = _COMMON
ONNXRUNTIME_DEVICES = _COMMON
