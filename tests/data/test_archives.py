import io
import shutil
import tarfile
import zipfile

import pytest

from lowkey.data.readers import archives
from lowkey.errors import UsageError

EXPECTED = {
    "train": {"pets/train/a/1.png": "a", "pets/train/猫/1.png": "猫"},
    "test": {"pets/test/a/1.png": "a"},
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LOWKEY_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder_and_is_unpacked_once(
    write_images, labels_of, load, capsys, format
):
    root = write_images(*EXPECTED["train"], *EXPECTED["test"])
    archive = shutil.make_archive(root / "packed" / "set", format, root, "pets")
    assert labels_of(archive) == EXPECTED
    assert load(archive).fingerprint == load(root / "pets").fingerprint
    assert load(root / "packed").fingerprint == load(root / "pets").fingerprint
    assert capsys.readouterr().err.count("Unpacking") == 1
    (root / "pets/test/a/1.png").rename(root / "pets/test/a/other.png")
    shutil.make_archive(root / "packed" / "set", format, root, "pets")
    assert labels_of(archive)["test"] == {"pets/test/a/other.png": "a"}


def test_archives_beside_a_table_in_an_archive(write_images, labels_of):
    root = write_images("train/1.png", "test/1.png")
    for split in ("train", "test"):
        shutil.make_archive(root / "set" / split, "zip", root / split)
    (root / "set" / "labels.csv").write_text("id,breed\n1,x\n")
    for data in (root / "set", shutil.make_archive(root / "all", "zip", root / "set")):
        assert labels_of(data) == {"train": {"train/1.png": "x"}}


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("../../../../out.png", 1, "outside its folder"),
        ("a/" * 1200 + "1.png", 1, "more than 100 deep"),
        ("a/1.png", 10**7, "100 times its own size"),
    ],
    ids=["escaping", "deep", "bomb"],
)
def test_an_archive_past_a_limit_leaves_nothing(
    tmp_path, cache, load, monkeypatch, name, size, cause
):
    monkeypatch.setattr(archives, "_ANY_SIZE", 10**6)
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(name, bytes(size))
    with tarfile.open(tmp_path / "set.tgz", "w:gz") as tarred:
        (member := tarfile.TarInfo(name)).size = size
        tarred.addfile(member, io.BytesIO(bytes(size)))
    for archive in ("set.zip", "set.tgz"):
        with pytest.raises(UsageError, match=cause):
            load(tmp_path / archive)
    assert not list(cache.rglob("*.png"))


@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
def test_an_archive_that_is_cut_short_is_refused(write_images, tmp_path, load, format):
    root = write_images(*(f"pets/{c}/{n}.png" for c in "ab" for n in range(20)))
    archive = tmp_path / shutil.make_archive(root / "set", format, root, "pets")
    content = archive.read_bytes()
    for end in range(2048, 6144, 512):
        archive.write_bytes(content[:end])
        with pytest.raises(UsageError, match="Cannot unpack"):
            load(archive)
