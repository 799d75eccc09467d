import os

import numpy as np
import onnx
import pytest

from corepin.cache import Cache
from corepin.errors import LoadError
from corepin.model import open_model
from tests.support.graphs import onnx_model, plain_onnxruntime, save_mlp

WEIGHTS = np.array([1, 2], np.float32)
INLINE = "g (float[2] x) => (float[2] y) { y = Add(x, w) }"
BRANCH = """g (bool c) => (float[2] y) {
    y = If(c) <then_branch = a () => (float[2] t) { t = Constant<value = float[2] {1, 2}>() },
               else_branch = b () => (float[2] e) { e = Constant<value = float[2] {3, 4}>() }>
}"""


def save_external(folder, location="w.bin", in_branch=False):
    """The weights are always written to w.bin; `location` is where the model says they are."""
    model = onnx_model(BRANCH) if in_branch else onnx_model(INLINE, w=WEIGHTS)
    tensor = model.graph.node[0].attribute[0].g.node[0].attribute[0].t if in_branch else model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    folder.mkdir(exist_ok=True)
    (folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_the_digest_follows_content_and_not_place(tmp_path):
    one, same, other = (
        save_mlp(tmp_path / f"{name}.onnx", seed=seed) for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert open_model(one).digest == open_model(same).digest != open_model(other).digest


@pytest.mark.parametrize("in_branch", [False, True])
def test_external_weights_are_part_of_the_model(tmp_path, in_branch):
    path = save_external(tmp_path, "./w.bin", in_branch)
    before = open_model(path)
    assert before.files == [path, tmp_path / "w.bin"]
    (tmp_path / "w.bin").write_bytes((WEIGHTS * 2).tobytes())
    assert open_model(path).digest != before.digest


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "..\\w.bin", "{outside}", "", "w.bin\0"])
def test_weights_outside_the_folder_are_refused(tmp_path, location, in_branch):
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    path = save_external(tmp_path / "model", location.format(outside=tmp_path / "w.bin"), in_branch)
    with pytest.raises(LoadError, match="must stay inside"):
        open_model(path)


def test_missing_weights_are_named(tmp_path):
    with pytest.raises(LoadError, match=r'"gone\.bin", which is not beside it'):
        open_model(save_external(tmp_path, "gone.bin"))


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["model.onnx", "w.bin"])
def test_linked_files_are_staged_as_plain_ones_that_engines_load(tmp_path, link, name):
    path = save_external(tmp_path / "snapshot")
    link((path.parent / name).rename(tmp_path / "blob"), path.parent / name)
    staged = open_model(path).without_links(Cache(tmp_path / "cache"))
    assert staged.path.is_relative_to(tmp_path / "cache")
    assert open_model(staged.path) == staged
    onnx.load(staged.path)
    assert plain_onnxruntime(staged.path, {"x": WEIGHTS})["y"].tolist() == [2, 4]


def test_plain_files_in_a_linked_folder_are_not_copied(tmp_path):
    save_external(tmp_path / "real")
    (tmp_path / "mount").symlink_to(tmp_path / "real")
    model = open_model(tmp_path / "mount/model.onnx")
    assert model.without_links(Cache(tmp_path / "cache")) == model


@pytest.mark.parametrize(
    ("name", "weights", "engine"), [("m.xml", "m.bin", "openvino"), ("m.MNN", "m.MNN.weight", "mnn")]
)
def test_native_formats_bring_their_weights_and_engine(tmp_path, name, weights, engine):
    (tmp_path / name).touch()
    (tmp_path / weights).touch()
    model = open_model(tmp_path / name)
    assert (model.companions, model.reference_engine, model.is_onnx) == ((weights,), engine, False)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "no graph"),
        ("m.onnx", b"<html>Not found</html>", "not an ONNX model"),
        ("m.onnx", onnx_model(INLINE, w=WEIGHTS).SerializeToString()[:30], "cut short"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.pt", b"", "must end in one of .onnx"),
    ],
    ids=["empty", "html", "truncated", "pointer", "suffix"],
)
def test_a_file_that_is_no_model_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        open_model(tmp_path / name)


def test_a_path_that_is_no_file_says_why(tmp_path):
    with pytest.raises(LoadError, match="does not exist"):
        open_model(tmp_path / "absent.onnx")
    with pytest.raises(LoadError, match="is not a file"):
        open_model(tmp_path)
