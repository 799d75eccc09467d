import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import corepin
from corepin.cache import Cache
from corepin.errors import LoadError


@pytest.fixture(autouse=True)
def spare(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp" / f"corepin-{os.getuid()}"


@pytest.fixture
def unwritable(tmp_path):
    # Below a file, since permissions do not stop root.
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def build(folder):
    (folder / "data").write_text("whole")


def test_an_entry_is_built_once_per_kind_and_key(tmp_path):
    entry = Cache(tmp_path).entry("kind", ("a", 1), build)
    assert Cache(tmp_path).entry("kind", ("a", 1), lambda _: pytest.fail("built twice")) == entry
    assert Cache(tmp_path).find("kind", ("a", 2)) is None
    assert Cache(tmp_path).find("other", ("a", 1)) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "data").write_text("wrong"),
        lambda entry: (entry / "data").unlink(),
        lambda entry: (entry / "data").rename(entry / "moved"),
        lambda entry: (entry / "extra").write_text("x"),
        lambda entry: (entry / ".seal").unlink(),
    ],
    ids=["changed", "deleted", "renamed", "added", "unsealed"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    cache = Cache(tmp_path)
    damage(cache.entry("kind", 1, build))
    assert cache.find("kind", 1) is None
    assert (cache.entry("kind", 1, build) / "data").read_text() == "whole"
    assert cache.find("kind", 1).is_relative_to(tmp_path / "kind")


def test_a_failed_build_leaves_nothing(tmp_path):
    def fail(folder):
        build(folder)
        raise LoadError("cannot convert")

    with pytest.raises(LoadError, match="cannot convert"):
        Cache(tmp_path).entry("kind", 1, fail)
    assert list((tmp_path / "kind").iterdir()) == []


def test_builders_that_race_share_one_whole_entry(tmp_path):
    everyone = threading.Barrier(4)

    def ask(_):
        entry = Cache(tmp_path).entry("kind", 1, lambda folder: (build(folder), everyone.wait(30)))
        return entry, (entry / "data").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(ask, range(4))) == {(Cache(tmp_path).find("kind", 1), "whole")}


def test_an_unwritable_root_leaves_a_private_temporary_folder(unwritable, spare):
    entry = Cache(unwritable).entry("kind", 1, build)
    assert entry.is_relative_to(spare)
    assert spare.stat().st_mode & 0o777 == 0o700
    assert Cache(unwritable).find("kind", 1) == entry


def test_a_link_in_place_of_the_temporary_folder_is_not_followed(tmp_path, unwritable, spare):
    Cache(tmp_path / "planted").entry("kind", 1, build)
    spare.symlink_to(tmp_path / "planted")
    with pytest.raises(LoadError, match="--cache-dir"):
        Cache(unwritable).entry("kind", 1, build)


def test_the_environment_names_the_default_root(tmp_path, monkeypatch):
    monkeypatch.setenv("COREPIN_CACHE_DIR", str(tmp_path))
    assert Cache().root == tmp_path


def test_past_its_size_the_cache_drops_the_least_recently_used_but_nothing_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("corepin.cache.KEPT_BYTES", 5 * 2**20)
    cache = Cache(tmp_path)

    def add(key):
        return cache.entry("kind", key, lambda folder: (folder / "data").write_bytes(bytes(2 * 2**20)))

    for age, key in enumerate(["used again", "unused"]):
        os.utime(add(key), (age, age))
    assert cache.find("kind", "used again")
    add("new")
    add("newer")
    kept = [key for key in ("used again", "unused", "new", "newer") if cache.find("kind", key)]
    assert kept == ["used again", "new", "newer"]


def test_scratch_needs_room_and_clears_what_a_killed_process_left(tmp_path):
    left = tmp_path / "scratch" / "left"
    left.mkdir(parents=True)
    os.utime(left, (0, 0))
    assert Cache(tmp_path).scratch(2**62) is None
    with Cache(tmp_path).scratch(1) as folder:
        assert list(map(str, left.parent.iterdir())) == [folder]


def install(folder):
    shutil.copytree(Path(corepin.__file__).parent, folder / "corepin", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def entry_made_by(installed, root, first=""):
    ask = "print(Cache(pathlib.Path(sys.argv[1])).entry('kind', 1, lambda _: None))"
    code = f"import pathlib, sys\nfrom corepin.cache import Cache\n{first}\n{ask}"
    return subprocess.check_output([sys.executable, "-c", code, root], cwd=installed, text=True)


def test_entries_belong_to_the_code_wherever_it_is_installed(tmp_path):
    here, there, root = install(tmp_path / "here"), install(tmp_path / "there"), tmp_path / "cache"
    before = entry_made_by(here, root)
    assert entry_made_by(there, root) == entry_made_by(here, root) == before

    upgrade = "pathlib.Path('corepin/planning/memory.py').write_text('fixed = True')"
    assert entry_made_by(there, root, first=upgrade) == before, "a running process still holds the old code"
    assert entry_made_by(there, root) != before


@pytest.mark.parametrize("library", ["onnx", "onnx_ir"])
def test_entries_belong_to_the_libraries_that_shape_them(tmp_path, library):
    here = install(tmp_path / "here")
    before = entry_made_by(here, tmp_path / "cache")
    (here / f"{library}-99.dist-info").mkdir()
    (here / f"{library}-99.dist-info" / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    assert entry_made_by(here, tmp_path / "cache") != before


def test_entries_of_other_code_go_once_long_unused_and_downloads_stay(tmp_path, monkeypatch):
    cache, download = Cache(tmp_path), tmp_path / "huggingface" / "models--o--n"
    download.mkdir(parents=True)
    ours = cache.entry("kind", 1, build)
    with monkeypatch.context() as patch:
        patch.setattr("corepin.cache._code", lambda: "other")
        unused, recent = cache.entry("dropped kind", 1, build), cache.entry("kind", 1, build)
    for folder in (download, ours, unused):
        os.utime(folder, (0, 0))
    os.utime(recent, (time.time() - 24 * 3600,) * 2)
    cache.entry("kind", 2, build)
    assert [folder.exists() for folder in (download, ours, recent, unused)] == [True, True, True, False]
