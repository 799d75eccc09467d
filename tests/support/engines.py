"""Engine adapters driven directly, with nothing above them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from corepin.engines import LoadOptions, get_engine
from corepin.model import open_model


def load(engine, path, **options):
    return get_engine(engine).load(open_model(path), LoadOptions(**options))


def answer(network, run, inputs):
    names = network.signature.output_names
    return dict(zip(names, run(inputs, names), strict=True))


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the expected output's range."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.ptp(expected))


def on_core(core, work):
    """The result of `work` on a new thread that is pinned to `core`."""

    def pinned():
        os.sched_setaffinity(0, {core})
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(pinned).result()


def thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}
