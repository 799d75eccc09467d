import io
import re
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
from huggingface_hub import hf_hub_download
from PIL import ExifTags, Image
from tokenizers import Tokenizer, Truncation
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon, triton_inputs, wait_until
from tests.support.real_models import EXAMPLES, MINILM, minilm, resnet18

CAT, COFFEE = ((Path(__file__).parent / "data" / name).read_bytes() for name in ("cat.jpg", "coffee.jpg"))
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon():
    with Daemon(EXAMPLES / "embedding", EXAMPLES / "image-labels") as daemon:
        wait_until(lambda: daemon.http.get("/v2/health/ready").is_success)
        yield daemon


@pytest.fixture(scope="module")
def infer(daemon):
    def infer(model, name, items):
        result = client.infer(model, triton_inputs(tritonclient.grpc, {name: np.array(items, dtype=object)}))
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}

    with daemon.grpc_client() as client:
        yield infer


@pytest.fixture
def embed(infer):
    return lambda texts: infer("embedding", "text", texts)["embedding"]


@pytest.fixture
def label(infer):
    return lambda *images: infer("image-labels", "image", images)


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, quality=95, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def claiming_size(side):
    """A small JPEG whose frame header announces side x side pixels."""
    data = saved(Image.new("L", (8, 8)))
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + side.to_bytes(2) * 2 + data[at + 4 :]


def test_embeddings_match_onnxruntime_on_each_text_alone(embed):
    texts = [
        "long " * 1000,
        "A cat sleeps.",
        "",
        "Ünïcödé 猫 🐈\0",
        "some more words " * 12,
        "Dogs bark at the postman.",
    ]
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    network = onnxruntime.InferenceSession(minilm())
    for text, embedding in zip(texts, embed(texts), strict=True):
        ids = np.array([tokenizer.encode(text, padding=None, truncation=Truncation(256)).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = network.run(None, feed)[0][0].mean(axis=0)
        np.testing.assert_allclose(embedding, mean / np.linalg.norm(mean), atol=1e-4)


def test_callers_texts_share_batches(daemon):
    assert daemon.session("embedding")["batching"].startswith("on")


def test_similar_meanings_lie_close(embed):
    cat, kitten, tax = embed(["A cat is sleeping on the sofa.", "The kitten naps on a couch.", "File your tax return."])
    assert cat @ kitten > 0.6 > 0.2 > cat @ tax


def test_text_that_is_not_utf8_is_refused(embed):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.* text 1 is not UTF-8"):
        embed([b"fine", b"caf\xe9"])


def test_no_rows_in_gives_no_rows_out(embed, label):
    assert embed([]).shape == (0, 384)
    assert label()["labels"].shape == (0, 5)


def test_texts_are_grouped_with_others_of_their_length():
    group_by_length = runpy.run_path(str(EXAMPLES / "embedding" / "model.py"))["group_by_length"]
    assert list(group_by_length([200, 8, 9, 201, 8])) == [[1, 4, 2], [0, 3]]
    assert [len(group) for group in group_by_length([256] * 9)] == [4, 4, 1]


def test_photographs_get_the_right_labels(label):
    cat, coffee = label(CAT, COFFEE)["labels"]
    assert cat[0] in (b"tabby, tabby cat", b"tiger cat", b"Egyptian cat")
    assert coffee[0] == b"espresso"


def test_the_manuals_client_prints_what_it_says(daemon, monkeypatch, capsys):
    page = (EXAMPLES.parent / "docs" / "python-models.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "tritonclient" in block)
    monkeypatch.chdir(EXAMPLES.parent)
    exec(code.replace("127.0.0.1:8000", daemon.http_address), {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]


def test_scores_match_resizing_then_cropping_as_timm_does(label):
    pixels = np.asarray(opened(COFFEE).resize((352, 235), Image.Resampling.BICUBIC).crop((64, 6, 288, 230))) / 255
    image = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(np.float32)
    odds = np.exp(onnxruntime.InferenceSession(resnet18()).run(None, {"image": image})[0][0])
    np.testing.assert_allclose(label(COFFEE)["scores"][0], np.sort(odds / odds.sum())[:-6:-1], atol=1e-3)


def test_a_photograph_is_turned_as_its_exif_says(label):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = opened(COFFEE).transpose(Image.Transpose.ROTATE_90)
    upright, tagged, untagged = label(COFFEE, saved(sideways, exif=exif), saved(sideways))["scores"][:, 0]
    assert abs(tagged - upright) < 0.03 < 0.1 < abs(untagged - upright)


def test_a_malformed_exif_tag_does_no_harm(label):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 3, "Camera"
    data = saved(opened(COFFEE).rotate(180), exif=exif)
    make, resolution = (tag.to_bytes(2) + b"\0\2" for tag in (ExifTags.Base.Make, ExifTags.Base.XResolution))
    assert make in data
    assert label(data.replace(make, resolution, 1))["labels"][0, 0] == b"espresso"


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_greyscale_and_cmyk_are_read(label, mode):
    assert b" cat" in label(saved(opened(CAT).convert(mode)))["labels"][0, 0]


@pytest.mark.parametrize("size", [(1, 1), (1, 60_000), (225, 223)])
def test_any_proportions_are_read(label, size):
    assert 0 < label(saved(Image.new("RGB", size)))["scores"].sum() <= 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"", "is not a JPEG", id="empty"),
        pytest.param(b"hello", "is not a JPEG", id="text"),
        pytest.param(saved(Image.new("RGB", (8, 8)), "PNG"), "is not a JPEG", id="png"),
        pytest.param(CAT[: len(CAT) // 2], "is not a JPEG, or is damaged", id="cut short"),
        pytest.param(claiming_size(9_000), "has more than 64,000,000 pixels", id="large"),
        pytest.param(claiming_size(65_000), "has more than 64,000,000 pixels", id="bomb"),
    ],
)
def test_what_is_not_a_usable_jpeg_is_refused(label, data, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.* image 1 {message}"):
        label(CAT, data)
