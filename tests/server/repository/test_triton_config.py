import numpy as np
import pytest
from google.protobuf import json_format

from corepin.errors import LoadError
from corepin.schedule import ScheduleConfig
from corepin.signature import Signature, TensorSpec
from corepin_server.proto import pb
from corepin_server.repository import config_json, model_config

MODEL = Signature(
    (TensorSpec("x", "FP32", (-1, 6)), TensorSpec("n", "INT64", (-1,))),
    (TensorSpec("y", "FP32", (-1, -1)), TensorSpec("z", "FP32", (-1,)), TensorSpec("saved", "FP32", (-1, 2))),
)
RESHAPED = """
max_batch_size: 8
input [
  { name: "x" data_type: TYPE_FP32 dims: [2, 3] reshape { shape: [6] } },
  { name: "n" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }
]
output { name: "z" data_type: TYPE_FP32 dims: [1] reshape { } }
"""


@pytest.fixture
def entry(write, models):
    def entry(text):
        write("m/1/model.onnx")
        write("m/config.pbtxt", text)
        return models("m")["m"]

    return entry


@pytest.fixture
def triton(entry):
    return lambda text: entry(text).versions[0].triton


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("instance_group [{count: 2 kind: KIND_CPU}, {kind: KIND_CPU}]", {"type": "cpu", "lanes": 3}),
        ("instance_group [{count: 2}, {count: 5 passive: true}]", {"lanes": 2}),
        ("instance_group {kind: KIND_GPU gpus: [1]}", {"type": "cuda", "backend_config": {"device_id": 1}}),
        ('parameters {key: "intra_op_thread_count" value {string_value: "4"}}', {"num_threads": 4}),
        ('parameters {key: "intra_op_thread_count" value {string_value: "0"}}', {}),
    ],
)
def test_the_file_implies_the_default_schedule(entry, text, expected):
    assert entry(text).versions[0].settings.schedules == {"default": ScheduleConfig(**expected)}


def test_corepin_yaml_wins_key_by_key_and_batching_is_never_forced(entry, write):
    write("m/corepin.yaml", "schedules: {default: {lanes: 1}}")
    settings = (
        entry("max_batch_size: 16 dynamic_batching {} instance_group {count: 4 kind: KIND_GPU}").versions[0].settings
    )
    assert settings.schedules["default"] == ScheduleConfig(type="cuda", lanes=1)
    assert (settings.batching.max_batch_size, settings.batching.enabled) == (16, "auto")


@pytest.mark.parametrize(
    ("policy", "wanted", "older"),
    [
        ("", [3], [1, 2]),
        ("version_policy: { all: {} }", [1, 2, 3], []),
        ("version_policy { latest { num_versions: 2 } }", [2, 3], [1]),
        ("version_policy { specific { versions: [9, 1] } }", [1, 9], []),
    ],
)
def test_the_version_policy_picks_versions(entry, write, policy, wanted, older):
    write("m/2/model.onnx")
    write("m/3/model.onnx")
    found = entry(policy)
    assert ([v.version for v in found.versions], [v.version for v in found.older]) == (wanted, older)
    assert all((v.problem is not None) == (v.version == 9) for v in found.versions)


@pytest.mark.parametrize(
    ("text", "name"),
    [("", "model.py"), ('backend: "onnxruntime"', "model.onnx"), ('default_model_filename: "b.onnx"', "b.onnx")],
)
def test_the_file_chooses_among_model_files(entry, write, text, name):
    write("m/1/model.py")
    write("m/1/b.onnx")
    assert entry(text).versions[0].path.name == name


def test_a_python_model_written_for_triton_is_refused(entry, write):
    write("m/1/model.py", "import triton_python_backend_utils\nclass TritonPythonModel: ...")
    assert "is written for Triton" in entry('backend: "python"').versions[0].problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sequence_batching {}", "does not support sequence_batching"),
        ('platform: "ensemble" ensemble_scheduling {}', "does not support ensemble_scheduling"),
        ("model_transaction_policy { decoupled: true }", "does not support decoupled"),
        ('input { name: "x" allow_ragged_batch: true }', "does not support allow_ragged_batch"),
        ('platform: "tensorrt_plan"', 'no platform "tensorrt_plan"'),
        ('backend: "pytorch"', "export the model to ONNX"),
        ("\nmax_batchsize: 8", 'line 2: unknown field "max_batchsize" (did you mean "max_batch_size"?)'),
        ("input { data_type: FP32 }", '"FP32" is not one of TYPE_INVALID, TYPE_BOOL'),
        ("max_batch_size: 8.5", "8.5"),
        ("max_batch_size: -1", "expected 0 or more"),
        ("max_batch_size: 8".encode("utf-16"), "save the file as UTF-8"),
        ('default_model_filename: "../../x.onnx"', "inside the model's folder"),
        ('output { name: "y" label_filename: "/etc/passwd" }', "inside the model's folder"),
        ('output { name: "y" label_filename: "absent.txt" }', "is not a file"),
        ('parameters {key: "intra_op_thread_count" value {string_value: "two"}}', "expected a whole number"),
        ("version_policy { specific {} }", "selects no version"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(entry, text, message):
    problem = entry(text).problem
    assert "config.pbtxt: " in problem
    assert message in problem


def test_empty_sections_ask_for_nothing(entry):
    assert entry("model_operations {} model_repository_agents {}").problem is None


def test_tuning_is_listed_as_ignored(triton):
    config = triton("""optimization { graph { level: 1 } } model_transaction_policy { decoupled: false }
        dynamic_batching { max_queue_delay_microseconds: 100 }
        parameters { key: "execution_mode" value { string_value: "1" } }""")
    assert config.ignored == (
        "optimization",
        "dynamic_batching.max_queue_delay_microseconds",
        "parameters.execution_mode",
    )


def test_files_are_read_as_people_type_them(triton, write):
    write("m/type_8.0", "\ufeffcat\r\n\r\nred\u2028fox \r\n  \r\n")
    config = triton(
        "\ufeff# it's\rmax_batch_size: 8.0\r\nresponse_cache { enable: TRUE }\r\n"
        'output { name: "y" data_type: type_fp32 label_filename: "type_8.0" }\r\n'
    )
    assert config.max_batch_size == 8
    assert config.labels == {"y": ("cat", "", "red\u2028fox")}
    assert config.message().output[0].data_type == pb.TYPE_FP32


def test_clients_see_the_declared_shapes(triton):
    view = triton(RESHAPED).view(MODEL, keep=["saved"])
    assert [spec.shape for spec in view.signature.inputs] == [(-1, 2, 3), (-1, 1)]
    assert view.signature.output_names == ("z", "saved")
    assert view.reshapes
    assert (view.engine_shape("x", (5, 2, 3)), view.engine_shape("n", (5, 1))) == ((5, 6), (5,))
    assert (view.wire_shape("z", (5,)), view.wire_shape("saved", (5, 2))) == ((5, 1), (5, 2))


def test_what_is_not_declared_comes_from_the_model(triton):
    assert triton("max_batch_size: 8").view(MODEL).signature == MODEL
    view = triton('input { name: "x" dims: [-1, -1] } output { name: "y" dims: [-1, 4] }').view(MODEL)
    assert view.signature == Signature(MODEL.inputs, (TensorSpec("y", "FP32", (-1, 4)),))
    assert not view.reshapes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('input { name: "nope" }', 'no input "nope"; it has "x", "n"'),
        ('output [{ name: "y" }, { name: "y" }]', "listed twice"),
        ('input { name: "n" data_type: TYPE_INT32 }', "the model's is TYPE_INT64"),
        ('input { name: "x" dims: [6] }', "max_batch_size is 0, so dims include"),
        ('max_batch_size: 2 input { name: "x" dims: [7] }', "declared as [-1, 7], but the model's is [-1, 6]"),
        ('max_batch_size: 2 input { name: "x" dims: [7] reshape { shape: [6] } }', "differ in size"),
    ],
)
def test_a_declaration_that_does_not_fit_the_model_fails_the_load(triton, text, message):
    with pytest.raises(LoadError) as caught:
        triton(text).view(MODEL)
    assert message in str(caught.value)


def test_warmup_samples_become_engine_inputs(triton, write):
    row = np.arange(6, dtype=np.float32)
    write("m/warmup/x.raw", row.tobytes())
    config = triton(f"""{RESHAPED} model_warmup {{ name: "a" batch_size: 2 count: 2
        inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: [2, 3] input_data_file: "x.raw" }} }}
        inputs {{ key: "n" value {{ data_type: TYPE_INT64 dims: [1] zero_data: true }} }} }}""")
    _, inputs = config.warmup(MODEL)
    np.testing.assert_array_equal(inputs["x"], np.stack([row, row]), strict=True)
    np.testing.assert_array_equal(inputs["n"], np.zeros(2, np.int64), strict=True)
    write("m/warmup/x.raw", b"short")
    assert config.warmup(MODEL) == []
    with pytest.raises(LoadError, match=r'model_warmup "a".*too few'):
        triton(config.path.read_text()).warmup(MODEL)


def test_warmup_text_is_read_with_its_length_prefixes(triton, write):
    write("m/warmup/t", b"\2\0\0\0hi\1\0\0\0!")
    config = triton(
        'model_warmup { inputs { key: "t" value { data_type: TYPE_STRING dims: 2 input_data_file: "t" } } }'
    )
    [inputs] = config.warmup(Signature((TensorSpec("t", "BYTES", (-1,)),), ()))
    assert inputs["t"].tolist() == [b"hi", b"!"]


@pytest.mark.parametrize(
    ("text", "batch_rows", "max_batch_size"),
    [(None, 32, 32), (None, 0, 0), (RESHAPED, 4, 8), (RESHAPED, 0, 8), ('input { name: "x" dims: [-1, 6] }', 32, 0)],
)
def test_the_reported_config_agrees_with_the_metadata(triton, text, batch_rows, max_batch_size):
    file = text and triton(text)
    signature = file.view(MODEL).signature if file else MODEL
    config = model_config("m", "onnxruntime_onnx", signature, file, batch_rows, lanes=2)
    batch = (-1,) if max_batch_size else ()
    assert config.max_batch_size == max_batch_size
    assert config.HasField("dynamic_batching") == bool(max_batch_size and batch_rows)
    for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
        assert [(t.name, (*batch, *t.dims)) for t in tensors] == [(spec.name, spec.shape) for spec in specs]


def test_the_json_has_numbers_and_defaults_but_no_unused_sections(triton):
    file = triton(RESHAPED + 'parameters { key: "a" value { string_value: "b" } }')
    config = model_config("m", "onnxruntime_onnx", file.view(MODEL).signature, file, 8, lanes=2)
    plain = config_json(config)
    assert (plain["input"][0]["dims"], plain["input"][0]["optional"]) == ([2, 3], False)
    assert plain["dynamic_batching"]["max_queue_delay_microseconds"] == 0
    assert plain["instance_group"][0]["kind"] == "KIND_CPU"
    assert not {"sequence_batching", "ensemble_scheduling", "model_transaction_policy"} & set(plain)
    assert json_format.ParseDict(plain, pb.ModelConfig()) == config
