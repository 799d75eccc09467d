"""Loading a model in partitions: one that has delegates, or that runs on an inexact backend."""

from __future__ import annotations

import gc
from dataclasses import replace

from corepin.cache import Record
from corepin.delegates.network import Division, Partition, PartitionedNetwork, Split, in_partition
from corepin.engines import LoadOptions, Network, load_on
from corepin.errors import CorepinError, LoadError
from corepin.heap import trim_heap
from corepin.model import ModelFile

_DIVISIONS = Record("divisions", Division)


def load_partitioned(model: ModelFile, split: Split, options: LoadOptions) -> PartitionedNetwork:
    key = (model.digest, split.rest, options.save_tensors)
    division = None if split.delegates else _DIVISIONS.recall(options.cache, key)
    files = [each.find_file(options.cache) for each in division.partitions] if division else []
    kernels: dict[int, Network] = {}
    if division is None or not all(files):
        # Imported here because onnx-ir is large, and a worker finds in the cache what its planner has written.
        from corepin.delegates.files import write_division

        try:
            division, kernels = write_division(model, split, options)
        finally:
            # The parsed graph holds every weight, in reference cycles.
            gc.collect()
            trim_heap()
        if not split.delegates:
            _DIVISIONS.keep(options.cache, key, division)
        files = [each.find_file(options.cache) for each in division.partitions]
    networks = []
    for index, (partition, file) in enumerate(zip(division.partitions, files, strict=True)):
        try:
            networks.append(kernels.get(index) or _load(partition, file, options))
        except CorepinError as error:
            raise in_partition(error, index, division) from None
    return PartitionedNetwork(division, networks, split.rest.type)


def _load(partition: Partition, file: ModelFile | None, options: LoadOptions) -> Network:
    if file is None:
        raise LoadError("its file has gone from the cache")
    if partition.is_light:
        options = replace(options, num_threads=1, lanes=options.lanes + bool(options.wide_threads), wide_threads=0)
    return load_on(partition.backend, file, replace(options, save_tensors=()))
