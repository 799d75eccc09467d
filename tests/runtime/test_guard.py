import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from pydantic import TypeAdapter

from corepin.guard import LARGEST_FLOAT, Axis, DivertedError, Guard, Length, Mask

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32]
LOWEST = np.finfo(np.float32).min
PLAIN = Guard()
BIASED = Guard(((Mask("bias"),),))
TWO_MASKS = Guard(((Mask("bias"), Mask("keep", shows=True)),))


def diversion(guard=PLAIN, outputs=None, **inputs):
    """Why the guard diverts these, or None."""
    runs = []

    def engine(inputs, names):
        runs.append(names)
        return [np.zeros(1, np.float32)] if outputs is None else outputs

    try:
        guard.around(engine)(inputs, ["y"])
    except DivertedError as error:
        assert bool(runs) == (outputs is not None), "a doubtful input reached the engine"
        return str(error)
    assert runs == [["y"]]
    return None


@pytest.mark.parametrize("dtype", [*FLOATS, np.bool_, np.uint8, np.int32, np.int64, np.uint64, object])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_ordinary_tensors_pass_both_ways(dtype, shape):
    array = np.ones(shape, dtype)
    (answer,) = PLAIN.around(lambda inputs, names: [inputs["x"]])({"x": array}, ["y"])
    assert answer is array


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("position", [0, 500, 1000])
def test_a_value_that_is_not_finite_is_found_anywhere(dtype, value, position):
    array = np.zeros(1001, dtype)
    array[position] = value
    assert "not finite" in diversion(x=array)
    assert diversion(outputs=[np.zeros(1), array]) == "an output is not finite"


@pytest.mark.parametrize(
    "array",
    [
        np.float32([-7654321e20]),
        np.int64([7654321 * 2**20]),
        np.int32([-76543210]),
        np.uint64([2**64 - 1]),
        np.float64([0.7654321]),
        np.zeros((0, 3), np.float32),
        np.zeros((3, 0), bool),
    ],
)
def test_a_doubtful_tensor_is_diverted_by_name_and_without_its_values(array):
    reason = diversion(fine=np.float32([1]), x=array)
    assert reason.startswith('input "x" ')
    assert "654321" not in reason


def test_the_limits_themselves_pass():
    largest = np.float32([-LARGEST_FLOAT, LARGEST_FLOAT])
    assert diversion(x=np.int64([-(2**24), 2**24]), y=largest) is None
    assert diversion(x=np.int64([2**24 + 1]))
    assert diversion(y=np.nextafter(largest, np.float32(-np.inf)))


@pytest.mark.parametrize("fill", [-1e4, LOWEST, -np.inf])
def test_a_bias_may_hide_all_but_one_position_of_each_row(fill):
    assert diversion(BIASED, bias=np.float32([[0, fill], [fill, -5]])) is None
    assert diversion(BIASED, bias=np.float32([[0, 0], [fill, fill]])) == 'input "bias" masks a whole row'
    assert diversion(BIASED, bias=np.array(fill, np.float32)) == 'input "bias" masks a whole row'


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_bias_is_free_only_downwards(value):
    assert "not finite" in diversion(BIASED, bias=np.float32([0, value]))


def test_only_the_bias_may_be_huge():
    assert diversion(BIASED, bias=np.float32([0]), x=np.float32([0, LOWEST])).startswith('input "x"')


@pytest.mark.parametrize("shows", [False, True])
def test_a_boolean_mask_must_show_something_in_each_row(shows):
    guard = Guard(((Mask("flags", shows),),))
    assert diversion(guard, flags=np.array([[shows, not shows], [shows, shows]])) is None
    assert "whole row" in diversion(guard, flags=np.array([[shows, shows], [not shows, not shows]]))


def test_of_the_masks_that_meet_only_one_may_hide_anything():
    hiding = {"bias": np.float32([0, -np.inf]), "keep": np.array([False, True])}
    assert "between them" in diversion(TWO_MASKS, **hiding)
    assert diversion(TWO_MASKS, **hiding | {"bias": np.float32([0, -5])}) is None
    assert diversion(Guard(tuple((mask,) for mask in TWO_MASKS.softmaxes[0])), **hiding) is None


@pytest.mark.parametrize(
    ("ids", "mask", "reason"),
    [
        (3, 4, 'inputs "ids" and "mask" differ in length'),
        (3, 1, 'inputs "ids" and "mask" differ in length'),
        (1, 1, 'axis 1 of input "ids" has length 1, and only 2 to 4 is known to be safe'),
        (5, 5, 'axis 1 of input "ids" has length 5, and only 2 to 4 is known to be safe'),
    ],
)
def test_tied_axes_must_have_one_length_within_the_limits(ids, mask, reason):
    length = Length((Axis("ids", 1), Axis("mask", 0)), least=2, most=4)
    for fitting in (2, 4):
        length.check({"ids": np.zeros((9, fitting)), "mask": np.zeros(fitting)})
    with pytest.raises(DivertedError) as error:
        length.check({"ids": np.zeros((9, ids)), "mask": np.zeros(mask)})
    assert str(error.value) == reason


@pytest.mark.parametrize("check", [PLAIN, TWO_MASKS, Length((Axis("ids", 1),), least=3)])
def test_a_check_survives_pickle_and_json(check):
    adapter = TypeAdapter(type(check))
    assert pickle.loads(pickle.dumps(check)) == check
    assert adapter.validate_json(adapter.dump_json(check)) == check


def test_importing_the_guard_loads_no_graph_library():
    script = "import sys, corepin.guard; sys.exit('onnx' in sys.modules or 'onnx_ir' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
