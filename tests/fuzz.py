"""Coverage-guided fuzzing of the request decoders. `make fuzz` runs it; anything but a clear refusal is a finding."""

import json
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["corepin_server.rest", "corepin_server.grpc", "corepin_server.protocol"]):
    from corepin.errors import CorepinError
    from corepin_server.errors import status_of
    from corepin_server.grpc import decoding as grpc
    from corepin_server.proto import pb
    from corepin_server.protocol.raw import DATATYPES, from_raw
    from corepin_server.rest import decoding as rest
    from corepin_server.rest.encoding import preferred_encoding


def as_the_worker_would(heads, datas):
    for (name, datatype, shape), data in zip(heads, datas, strict=True):
        array = from_raw(name, DATATYPES[datatype], shape, data)
        assert array.dtype.hasobject or array.nbytes == memoryview(data).nbytes


def over_rest(decoded):
    as_the_worker_would(*decoded[2:4])


def around_arrays(content):
    """Cutting arrays out must change neither the tensors nor whether the body is refused."""

    def decoded(long_bytes):
        rest._LONG_BYTES = long_bytes
        with suppress(CorepinError):
            request_id, _, heads, datas, *_ = rest.decode_request(content, None)
            return request_id, heads, list(map(bytes, datas))

    assert decoded(3) == decoded(2**20)


def over_grpc(content):
    whole = None
    with suppress(CorepinError):
        whole = grpc.parse(content)
    others, raws = grpc.split_off_raws(content)
    message = grpc.parse(others)
    assert whole is None or list(map(bytes, raws or message.raw_input_contents)) == list(whole.raw_input_contents)
    as_the_worker_would(*grpc.decode(message, raws or message.raw_input_contents)[1:3])


DECODERS = [
    lambda content: over_rest(rest.decode_request(content, None)),
    lambda content: over_rest(rest.decode_request(content[1:], content[0] if content else 0)),
    lambda content: over_rest(rest.decode_compressed(content, None, 2**20)),
    over_grpc,
    around_arrays,
    preferred_encoding,
]


def decode(data):
    try:
        DECODERS[data[0] % len(DECODERS) if data else 0](data[1:])
    except CorepinError as error:
        assert status_of(error).http < 500
        str(error).encode()


def seeds():
    examples = {"FP32": 1.5, "FP16": 1, "INT8": -3, "UINT64": 7, "BOOL": True, "BYTES": "a"}
    for datatype, value in examples.items():
        tensor = {"name": "x", "datatype": datatype, "shape": [2, 2]}
        for data in ([value] * 4, [[value] * 2] * 2):
            text = json.dumps({"id": "a", "inputs": [tensor | {"data": data}], "outputs": [{"name": "y"}]}).encode()
            yield from (b"\0" + text, b"\4" + text, b"\2" + zlib.compress(text))
        head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": 16}}]}).encode()
        yield bytes([1, len(head)]) + head + bytes(16)
        yield b"\3" + pb.ModelInferRequest(inputs=[tensor], raw_input_contents=[bytes(16)]).SerializeToString()
        for field in ("int_contents", "fp32_contents"):
            typed = tensor | {"contents": {field: [1, 2, 3, 4]}}
            yield (
                b"\3" + pb.ModelInferRequest(inputs=[typed], parameters={"p": {"bool_param": True}}).SerializeToString()
            )
    yield b"\5gzip;q=0.5, deflate"


if __name__ == "__main__":
    for number, seed in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, decode)
    atheris.Fuzz()
