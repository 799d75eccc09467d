"""The ONNX operators that each inexact backend may be given.

`graph.eligibility.entries` names them: `Op:attribute=value` has an option that is not the default, and `Op/form` admits
a form of `Op`, or with `*` of several operators, that some engine gets wrong. An entry is earned by passing
tests/runtime/engines/test_operators*.py, which refuse one that they have no case for.
"""


def _entries(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR_RESIZES = frozenset(
    # torch writes `nearest_mode` even where it means nothing.
    f"Resize{coordinates and ':coordinate_transformation_mode='}{coordinates}:mode=linear{nearest}"
    for coordinates in ("", "align_corners", "asymmetric", "pytorch_half_pixel")
    for nearest in ("", ":nearest_mode=floor")
)
_EVERYWHERE = _entries(
    """
    Abs Add Cast Clip Concat Conv Conv:auto_pad=SAME_UPPER Conv:auto_pad=VALID Div Erf Flatten Gather Gemm
    GlobalAveragePool LeakyRelu MatMul Max MaxPool Min Mul Neg Pow ReduceMean ReduceSum Relu Reshape Shape Sigmoid
    Softmax Sqrt Squeeze Sub Transpose Unsqueeze
    """
)
_BEYOND_MINDSPORE = (
    _EVERYWHERE
    | _LINEAR_RESIZES
    | _entries(
        """
        */bool */lower-rank AveragePool AveragePool/1d AveragePool:auto_pad=SAME_UPPER AveragePool:auto_pad=VALID
        AveragePool:ceil_mode=1 BatchNormalization Clip/limits ConstantOfShape Conv/overpadded ConvTranspose
        DepthToSpace DepthToSpace:mode=CRD Elu Equal Expand Flatten/axis Gather/several GlobalAveragePool/1d HardSigmoid
        HardSwish Identity MaxPool/1d MaxPool:auto_pad=SAME_UPPER MaxPool:auto_pad=VALID MaxPool:ceil_mode=1 Not PRelu
        Pad Pad:mode=edge Pad:mode=reflect Pow/integer Reciprocal ReduceMax ReduceMean/short ReduceMin ReduceSum/short
        Reshape:allowzero=1 Resize Resize:coordinate_transformation_mode=asymmetric:nearest_mode=floor Shape/part Slice
        Split Squeeze/unordered Sum Tanh Tile Transpose/general Unsqueeze/unordered Where
        """
    )
)
_BEYOND_MNN = _BEYOND_MINDSPORE | _entries(
    """
    Add/table AveragePool/3d AveragePool/dilated AveragePool:count_include_pad=1 Conv/1d Conv/3d
    Conv:auto_pad=SAME_LOWER ConvTranspose/1d ConvTranspose/3d DequantizeLinear Dropout Gelu Gelu:approximate=tanh
    Gemm/general GlobalAveragePool/3d GlobalMaxPool GlobalMaxPool/1d GlobalMaxPool/3d GlobalMaxPool/signed IsNaN
    LogSoftmax LogSoftmax/inner MatMul/broadcast MatMul/vector Max/variadic MaxPool/3d MaxPool/dilated MaxPool/signed
    Min/variadic Mul/table PRelu/trailing Pad/value QuantizeLinear ReduceL2 Slice/negative Softmax/inner Sub/table
    Sum/variadic Where/broadcast com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu
    com.microsoft.QuickGelu
    """
)

MINDSPORE_LITE = _EVERYWHERE | _entries("MaxPool/signed")
MNN = _BEYOND_MINDSPORE | _entries("InstanceNormalization LayerNormalization")
ONNXRUNTIME_DEVICES = _BEYOND_MNN
OPENVINO = _BEYOND_MNN | _entries(
    """
    Attention GRU GRU:direction=bidirectional GRU:direction=bidirectional:linear_before_reset=1
    GRU:linear_before_reset=1 GroupNormalization InstanceNormalization LSTM LSTM:direction=bidirectional
    LayerNormalization Mish RMSNormalization Slice/backward com.microsoft.SkipLayerNormalization
    """
)
