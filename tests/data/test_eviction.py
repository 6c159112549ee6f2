import gc
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from lowkey.cli import app
from lowkey.data import eviction
from lowkey.data.view import View
from lowkey.errors import UsageError

PHOTO = View(100, 100, 3)  # 30 kB an image


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWKEY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LOWKEY_CACHE_LIMIT", "0.00015")  # two sets, and not three
    return tmp_path / "cache"


@pytest.fixture
def use(write_images, load, cache):
    """Load a set of two images. What was used before it is then a day older."""

    def use(name):
        gc.collect()
        for entry in eviction.entries():
            os.utime(entry.path, (0, entry.last_used - 86_400))
        return load(write_images(f"{name}/a/0.png", f"{name}/b/0.png") / name, PHOTO)

    return use


def packs(cache):
    return set(cache.glob("images/*"))


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(1000))
    return path


def command(*flags):
    gc.collect()
    result = CliRunner().invoke(app, ["cache", "--json", *flags])
    assert result.exit_code == 0
    return json.loads(result.stdout)


def test_the_least_recently_used_goes_first(use, cache):
    use("first")
    first = packs(cache)
    use("second")
    second = packs(cache) - first
    use("first")
    use("third")
    assert first < packs(cache) and not second & packs(cache)
    assert 120_000 < command()["size"] <= 150_000


def test_what_a_job_uses_stays_even_past_the_limit(use, cache, monkeypatch, capsys):
    monkeypatch.setenv("LOWKEY_CACHE_LIMIT", "0")
    running = [use("first"), use("second")]
    assert "more than its limit" in capsys.readouterr().err
    after = command("--clear")
    assert len(packs(cache)) == 2 and after["in_use"] == after["size"] > 120_000
    running.pop()
    command("--clear")
    assert len(packs(cache)) == 1


def test_a_full_disk_evicts_only_if_that_is_enough(use, cache, monkeypatch):
    use("first")
    gc.collect()
    usage = eviction.shutil.disk_usage(cache)._replace(free=0)
    monkeypatch.setattr(eviction.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="Not enough space"):
        eviction.make_room(70_000)
    assert packs(cache)
    eviction.make_room(50_000)
    assert not packs(cache)


def test_clearing_removes_every_kind_and_nothing_of_the_users(use, cache, tmp_path):
    use("first")
    names = [f"archives/{'a' * 16}/files/x.png", "downloads/cifar10/x", f"grey/{'b' * 16}"]
    names += [f"images/{'c' * 16}/index.npz", f"features/{'d' * 32}/x.safetensors"]  # 0.2.0's
    ours = [put(cache / name) for name in names]
    names = ["notes.txt", "images/cat/1.png", "downloads/tax.pdf", "archives/2020.zip"]
    theirs = [put(cache / name) for name in names] + [put(tmp_path / "elsewhere/x")]
    if os.name == "posix":
        (cache / "downloads/svhn").symlink_to(tmp_path / "elsewhere")
    before = command()
    assert (before["path"], before["limit"]) == (str(cache.resolve()), 150_000)
    assert (before["kinds"]["archives"], before["kinds"]["features"]) == (1000, 1000)
    assert command("--clear")["size"] == 0
    assert not any(path.exists() for path in ours) and all(path.exists() for path in theirs)


def test_the_command_shows_place_size_and_limit(cache, monkeypatch):
    monkeypatch.delenv("LOWKEY_CACHE_LIMIT")
    shown = CliRunner().invoke(app, ["cache"]).stdout
    assert str(cache.resolve()) in shown and "50.0 GB" in shown and "0.0 MB" in shown


HOLDER = """
import pathlib, sys
from lowkey.data.eviction import keep
keep(pathlib.Path(sys.argv[1]))
print("holding", flush=True), input()
"""


def test_another_process_holds_an_entry_until_it_is_killed(cache):
    entry = put(cache / "archives" / ("a" * 16) / "x.png").parent
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, entry], **pipes) as holder:
        holder.stdout.readline()
        assert command("--clear")["in_use"] == 1000
        holder.kill()
    assert command("--clear")["size"] == 0 and not list(cache.glob("locks/*.lease*"))


def test_pictures_from_memory_leave_nothing_behind(load, cache):
    dataset = load((np.zeros((2, 8, 8, 3), np.uint8), [0, 1]), PHOTO)
    assert command()["kinds"].keys() == {"scratch"}
    del dataset
    assert command()["size"] == 0


def test_small_arrays_need_no_cache(load, monkeypatch, tmp_path):
    monkeypatch.setenv("LOWKEY_CACHE", str(put(tmp_path / "file") / "cache"))
    assert load((np.zeros((2, 8, 8, 3), np.uint8), [0, 1])).classes == ["0", "1"]


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf", "500MB"])
def test_a_limit_is_a_number_of_gigabytes(text, monkeypatch):
    monkeypatch.setenv("LOWKEY_CACHE_LIMIT", "2.5 GB")
    assert eviction.size_limit() == 2_500_000_000
    monkeypatch.setenv("LOWKEY_CACHE_LIMIT", text)
    with pytest.raises(UsageError, match="gigabytes"):
        eviction.size_limit()
