import numpy as np
import pytest

from corepin.errors import InvalidInputError, RunError
from corepin.running.batch import Padding, run_jobs

PADDING = Padding({"x": 0, "mask": 0}, trimmed=("double",), mask="mask")


class Recorder:
    """Doubles and sums each row, refuses negative values, and notes the shape of each run."""

    def __init__(self):
        self.shapes = []

    def __call__(self, inputs, names):
        x = inputs["x"]
        self.shapes.append(x.shape)
        if (x < 0).any():
            raise InvalidInputError(f"{x.min()} is negative")
        outputs = {"double": 2 * x, "sum": x.sum(axis=1), "total": x.sum().reshape(1)}
        return [outputs[name] for name in names]


def job(rows, outputs=("double", "sum"), mask=None):
    x = np.array(rows)
    return {"x": x, "mask": np.ones_like(x) if mask is None else np.array(mask)}, outputs


def as_lists(answers):
    return [[array.tolist() for array in answer] for answer in answers]


def test_each_caller_gets_its_own_rows_and_outputs_from_one_run():
    runner = Recorder()
    answers = run_jobs(runner, [job([[1, 2]], ["sum"]), job([[3, 4], [5, 6]], ["double", "sum"])], None)
    assert as_lists(answers) == [[[3]], [[[6, 8], [10, 12]], [7, 11]]]
    assert runner.shapes == [(3, 2)]


def test_shorter_rows_are_padded_and_their_answers_trimmed():
    runner = Recorder()
    answers = run_jobs(runner, [job([[1]]), job([[1, 2, 3]])], PADDING)
    assert as_lists(answers) == [[[[2]], [1]], [[[2, 4, 6]], [6]]]
    assert runner.shapes == [(2, 3)]


@pytest.mark.parametrize("mask", [[[0, 0]], [[1, 2]]], ids=["hides everything", "is not zeros and ones"])
def test_a_row_whose_mask_would_not_hide_padding_is_not_padded(mask):
    runner = Recorder()
    run_jobs(runner, [job([[1, 2]], mask=mask), job([[1, 2, 3]])], PADDING)
    assert runner.shapes == [(1, 2), (1, 3)]


@pytest.mark.parametrize("guilty", range(5))
def test_only_the_guilty_job_of_a_batch_fails(guilty):
    answers = run_jobs(Recorder(), [job([[-1 if n == guilty else n]], ["sum"]) for n in range(5)], None)
    assert isinstance(answers.pop(guilty), InvalidInputError)
    assert as_lists(answers) == [[[n]] for n in range(5) if n != guilty]


def test_an_output_without_a_row_for_each_input_row_is_never_shared_out():
    assert as_lists(run_jobs(Recorder(), [job([[1]], ["total"]), job([[5]], ["total"])], None)) == [[[1]], [[5]]]


def test_a_failed_batch_that_is_not_retry_safe_runs_once_and_tells_no_caller_of_another():
    runner = Recorder()
    answers = run_jobs(runner, [job([[1]]), job([[-77]])], None, retry_safe=False)
    assert runner.shapes == [(2, 1)]
    assert [type(each) for each in answers] == [RunError, RunError]
    assert "77" not in str(answers[0])
