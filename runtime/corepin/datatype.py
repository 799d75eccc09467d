"""Element types, named as in the Open Inference Protocol."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from corepin.errors import InvalidInputError

Array = npt.NDArray[Any]


class DataType(StrEnum):
    """In memory, a BYTES tensor is an object array whose elements are `bytes`."""

    _dtype: np.dtype[Any]
    _onnx_code: int

    def __new__(cls, name: str, dtype: npt.DTypeLike, onnx_code: int) -> DataType:
        member = str.__new__(cls, name)
        member._value_ = name
        member._dtype = np.dtype(dtype)
        member._onnx_code = onnx_code
        return member

    BOOL = "BOOL", np.bool_, 9
    UINT8 = "UINT8", np.uint8, 2
    UINT16 = "UINT16", np.uint16, 4
    UINT32 = "UINT32", np.uint32, 12
    UINT64 = "UINT64", np.uint64, 13
    INT8 = "INT8", np.int8, 3
    INT16 = "INT16", np.int16, 5
    INT32 = "INT32", np.int32, 6
    INT64 = "INT64", np.int64, 7
    FP16 = "FP16", np.float16, 10
    BF16 = "BF16", ml_dtypes.bfloat16, 16
    FP32 = "FP32", np.float32, 1
    FP64 = "FP64", np.float64, 11
    BYTES = "BYTES", np.object_, 8

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def onnx_code(self) -> int:
        return self._onnx_code

    @property
    def is_float(self) -> bool:
        return self in (DataType.FP16, DataType.BF16, DataType.FP32, DataType.FP64)

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @classmethod
    def of(cls, dtype: npt.DTypeLike) -> DataType:
        dtype = np.dtype(dtype)
        if dtype.kind in "SUT":
            return cls.BYTES
        try:
            return _BY_DTYPE[dtype.newbyteorder("=")]
        except KeyError:
            raise InvalidInputError(f"NumPy type {dtype} is not one of {', '.join(cls)}") from None

    @classmethod
    def from_onnx(cls, code: int) -> DataType | None:
        return next((member for member in cls if member.onnx_code == code), None)


_BY_DTYPE = {member.dtype: member for member in DataType}


def as_bytes_array(array: Array) -> Array:
    """Any array of text or bytes as a BYTES tensor, text encoded as UTF-8."""
    items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    if not all(isinstance(item, bytes) for item in items):
        raise InvalidInputError("a BYTES tensor holds only str and bytes")
    return np.array(items, dtype=object).reshape(array.shape)


def is_within(array: Array, low: float, high: float) -> bool:
    """Both ends are included, and NaN is within nothing."""
    if not array.size:
        return True
    return bool(low <= np.minimum.reduce(array, None).item() and np.maximum.reduce(array, None).item() <= high)
