import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
import webdataset
from PIL import Image
from support import chexds, contents, error_of, read_rows, start, wait_until, write_rows

from chexds.data import tars
from chexds.data.images import decode, find_images
from chexds.data.shards import Shards
from chexds.errors import ChexdsError


def arguments(source, out, size=32):
    return ["shard", "--images", source[0], "--labels", source[1], "--out", out, "--size", size]


@pytest.fixture
def copied(phantoms, tmp_path):
    return shutil.copytree(phantoms[0], tmp_path / "images"), shutil.copy(phantoms[1], tmp_path)


def decoded(image, size, format="PNG"):
    file = io.BytesIO()
    image.save(file, format)
    return np.frombuffer(decode(file.getvalue(), size), np.uint8).reshape(size, size)


def test_stock_webdataset_and_the_index_both_give_the_source_pixels(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "SHARD_BYTES", 50_000)
    chexds(*arguments(phantoms, tmp_path, size=48))
    urls = [str(path) for path in sorted(tmp_path.glob("*.tar"))]
    samples = {s["json"]["image"]: s for s in webdataset.WebDataset(urls, shardshuffle=False).decode("l8")}
    assert len(urls) > 6 and len(samples) == 122
    shards = Shards(tmp_path)
    indexed = dict(zip(shards.labels.images, shards.read(np.arange(122)), strict=True))
    for row in read_rows(phantoms[1]):
        source, sample = np.asarray(Image.open(phantoms[0] / row["image"])), samples[row["image"]]
        assert np.array_equal(sample["pgm"], source) and np.array_equal(indexed[row["image"]], source)
        assert sample["json"]["labels"] == {name: int(row[name]) for name in shards.labels.classes}


def test_the_same_input_gives_the_same_bytes(shards, copied, tmp_path):
    """Whatever the folder layout, the extension, the order of rows or the number of workers."""
    for number, path in enumerate(sorted(copied[0].iterdir())):
        (folder := copied[0] / f"images_{number % 3}" / "images").mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.with_suffix(".JPG").name)
    (copied[0] / ".DS_Store").write_text("stray")
    (copied[0] / "loop").symlink_to(copied[0])
    labels = write_rows(tmp_path / "reversed.csv", read_rows(copied[1])[::-1])
    chexds(*arguments([copied[0], labels], tmp_path / "out"), "--workers", 5)
    assert contents(tmp_path / "out") == contents(shards)


def test_one_picture_gives_the_same_pixels_in_every_mode():
    grey = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    expected = decoded(Image.fromarray(grey), 16)
    for mode in ["RGB", "RGBA", "LA", "P"]:
        assert np.array_equal(decoded(Image.fromarray(grey).convert(mode), 16), expected)
    for white in [4095, 65535]:
        deep = Image.fromarray(np.rint(grey / 255 * white).astype(np.uint16))
        assert all(np.array_equal(decoded(deep, 16, format), expected) for format in ["PNG", "TIFF"])


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (1024, 512))
    assert np.abs(decoded(Image.fromarray(stripes), 224) - 127.5).max() < 4


def test_real_originals_keep_their_picture(real_data, tmp_path):
    source = real_data / "nih-originals"
    chexds(*arguments([source / "images", source / "labels.csv"], tmp_path, size=256))
    shards = Shards(tmp_path)
    modes = []
    for name, pixels in zip(shards.labels.images, shards.read(np.arange(48)), strict=True):
        original = Image.open(source / "images" / name)
        modes.append(original.mode)
        block_means = np.asarray(original.getchannel(0)).reshape(256, 4, 256, 4).mean(axis=(1, 3))
        assert np.abs(pixels - block_means).mean() < 1.5
    assert modes.count("RGBA") == 6


def test_repeated_file_names_are_told_apart_by_their_folders(tmp_path):
    for folder in ["p1", "p11"]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "view.png").touch()
    found = find_images([tmp_path], ["p1/view.jpg", "p11/view.jpg", "p2/view.jpg"])
    assert found == [[f"{tmp_path}/p1/view.png"], [f"{tmp_path}/p11/view.png"], []]


def test_one_error_lists_every_bad_image_and_no_shard_is_left(copied, tmp_path):
    images = sorted(copied[0].iterdir())
    images[3].unlink()
    images[50].write_bytes(images[50].read_bytes()[:500])
    images[90].write_text("no picture")
    shutil.copy(images[99], images[99].with_suffix(".jpg"))
    message = error_of(*arguments(copied, tmp_path / "out"))
    assert "4 image(s)" in message and all(images[number].name in message for number in [3, 50, 90, 99])
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".lock"]


def test_a_killed_job_leaves_nothing_that_looks_complete(phantoms, tmp_path):
    out = tmp_path / "out"
    with start(*arguments(phantoms, out, size=700)) as job:
        wait_until(lambda: any(out.glob("*.partial")))
        job.kill()
    assert not any(out.glob("*.tar")) and not (out / "index.csv").exists()
    with pytest.raises(ChexdsError, match="no finished shards"):
        Shards(out)
    chexds(*arguments(phantoms, out))
    assert len(Shards(out).parts) == 122 and not any(out.glob("*.partial"))


def test_finished_shards_are_kept_and_never_replaced(copied, tmp_path, capsys):
    out = tmp_path / "out"
    chexds(*arguments(copied, out))
    before = contents(out)
    chexds(*arguments(copied, out))
    assert "Kept the shards" in capsys.readouterr().out
    assert "another size" in error_of(*arguments(copied, out, size=16))
    assert "another split" in error_of(*arguments(copied, out), "--seed", 1)
    shutil.copy(*sorted(copied[0].iterdir())[:2])
    assert "other images" in error_of(*arguments(copied, out))
    assert contents(out) == before


def test_a_users_own_files_are_not_replaced(phantoms, tmp_path):
    (tmp_path / "index.csv").write_text("mine")
    assert "index.csv" in error_of(*arguments(phantoms, tmp_path))
    assert (tmp_path / "index.csv").read_text() == "mine"


def test_a_split_column_is_not_silently_overruled(phantoms, shards, tmp_path):
    index = [
        {key: row[key] for key in ["image", "patient", "split", "Mass"]} for row in read_rows(shards / "index.csv")
    ]
    labels = write_rows(tmp_path / "labels.csv", index)
    assert "--split" in error_of(*arguments([phantoms[0], labels], tmp_path / "out"))
    chexds(*arguments([phantoms[0], labels], tmp_path / "out"), "--split", labels)
    assert Shards(tmp_path / "out").labels.images == [row["image"] for row in index]


@pytest.mark.parametrize("name", ["val-000000.tar", "index.csv"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"x"])
def test_damaged_shards_are_noticed(shards, tmp_path, name, damage):
    copy = shutil.copytree(shards, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(ChexdsError, match=name):
        Shards(copy).verify()


def test_sharding_imports_no_torch_and_leaves_webdataset_whole(phantoms, tmp_path):
    program = (
        "import sys; from chexds.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules;"
        "import torch, webdataset; assert issubclass(webdataset.WebDataset, torch.utils.data.IterableDataset)"
    )
    assert subprocess.run([sys.executable, "-c", program, *map(str, arguments(phantoms, tmp_path))]).returncode == 0
