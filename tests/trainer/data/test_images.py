import functools
import gzip
import hashlib
import http.server
import io
import struct
import threading
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import make_photos
from PIL import Image

from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.trainer.data import fashion_mnist, image_io
from shoal.trainer.data.image_folder import load_image_folder

pytestmark = pytest.mark.usefixtures("scratch")

# Grey, so that every mode can hold it, and different under every turn and flip.
LEVELS = np.kron(np.array([[0, 51, 102], [153, 204, 255]], np.uint8), np.ones((16, 16), np.uint8))
PICTURE = Image.fromarray(LEVELS)


def save(name, image=PICTURE, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)


def turned(orientation, undone_by):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return PICTURE.transpose(undone_by), {"exif": exif, "quality": 100}


def see_through():
    image = PICTURE.convert("RGBA")
    image.paste((200, 0, 0, 0), (32, 16, 48, 32))
    return image


SAVED_AS = {
    "grey.png": (PICTURE, {}),
    "colour.JPG": (PICTURE.convert("RGB"), {"quality": 100}),
    "cmyk.jpeg": (PICTURE.convert("CMYK"), {"quality": 100}),
    "palette.gif": (PICTURE.convert("P"), {}),
    "palette with a clear colour.png": (PICTURE.convert("P"), {"transparency": 255}),
    "alpha.png": (see_through(), {}),
    "grey alpha.png": (see_through().convert("LA"), {}),
    "16 bits.png": (Image.fromarray(LEVELS.astype(np.uint16) * 257), {}),
    "16 bits.TIF": (Image.fromarray((LEVELS.astype(np.uint16) * 257).astype(">u2")), {}),
    "float.tiff": (Image.fromarray(LEVELS.astype(np.float32) / 255), {}),
    "lossless.webp": (PICTURE, {"lossless": True}),
    "png in disguise.jpg": (PICTURE, {"format": "PNG"}),
    "portrait.jpg": turned(6, Image.Transpose.ROTATE_90),
    "portrait.tif": (turned(6, Image.Transpose.ROTATE_90)[0], {"tiffinfo": {0x0112: 6}}),
    "mirrored 猫.jpg": turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
    "bad metadata.jpg": (PICTURE, {"exif": b"Exif\0\0II*\0\xff\xff", "quality": 100}),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_any_way_of_saving_gives_the_same_picture(name):
    save(name, SAVED_AS[name][0], **SAVED_AS[name][1])
    image = np.asarray(image_io.read_image(name, 10**6, 32), int)
    assert image.shape == (32, 48, 3)
    assert abs(image - LEVELS[..., None]).max() <= 2


def tree(*names):
    for name in names:
        save(name, PICTURE.resize((20 + len(name), 50 - len(name))))


def labelled(images):
    pairs = zip(images.paths, images.labels, strict=True)
    return [(Path(path.decode()).name, images.classes[label]) for path, label in pairs]


def test_labels_go_by_name_whatever_validation_lacks():
    composed, apart = (unicodedata.normalize(form, "émeu") for form in ("NFC", "NFD"))
    tree("d/Train/ant/1.png", "d/Train/bee/deep/2.PNG", f"d/Train/{composed}/3.jpg")
    tree("d/valid/bee/4.png", f"d/valid/{apart}/5.png", "d/Train/.thumbnails/6.png")
    for stray in ("d/Train/ant/._1.png", "d/Train/ant/Thumbs.db", "d/Train/ant/notes.txt"):
        Path(stray).write_text("no image")
    with pytest.warns(ShoalWarning) as caught:
        train, val = load_image_folder("d", image_size=8)
    assert labelled(train) == [("1.png", "ant"), ("2.PNG", "bee"), ("3.jpg", composed)]
    assert labelled(val) == [("4.png", "bee"), ("5.png", composed)]
    assert [(val[i][0].shape, val[i][1]) for i in range(2)] == [((3, 8, 8), 1), ((3, 8, 8), 2)]
    strays, lacking = (str(warning.message) for warning in caught)
    assert "1 file (.txt)" in strays
    assert "no images of ant" in lacking


def test_a_seeded_split_takes_the_same_share_of_each_class():
    tree(
        *(f"d/{name}/{i}.png" for name, count in (("bus", 20), ("train", 10)) for i in range(count))
    )
    load = functools.partial(load_image_folder, val_fraction=0.2, hold_out_by="position")
    train, val = map(labelled, load("d"))
    assert [name for _, name in val] == ["bus"] * 4 + ["train"] * 2
    assert len({*train, *val}) == len(train) + len(val) == 30
    Path("d").rename("moved")
    assert labelled(load("moved")[1]) == val
    assert labelled(load("moved", seed=1)[1]) != val


def test_only_training_images_are_augmented():
    tree("d/a/1.png", "d/a/22.png", "d/b/3.png")
    train, val = load_image_folder("d", image_size=8)
    assert not torch.equal(train[0][0], train[0][0])
    assert torch.equal(val[0][0], val[0][0])


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["train/cat/1.png", "train/dog/2.png", "val/Cats/3.png"], "Rename Cats to cat"),
        (["1.png", "2.png"], "has no folder with images"),
        (["train/1.png", "val/2.png"], "has no folder with images"),
        (["photos/cat/1.png", "photos/dog/2.png"], "only one class, photos"),
    ],
)
def test_a_tree_that_would_mislabel_is_refused(names, words):
    tree(*(f"d/{name}" for name in names))
    with pytest.raises(ShoalError, match=words):
        load_image_folder("d")


def test_every_corrupt_image_is_named_even_after_a_good_check():
    tree("d/a/1.png", "d/a/2.png", "d/b/cut.jpg", "d/b/page.jpg", "d/b/nothing.png")
    load_image_folder("d")
    Path("d/b/cut.jpg").write_bytes(Path("d/b/cut.jpg").read_bytes()[:-60])
    Path("d/b/page.jpg").write_text("<html>404</html>")
    Path("d/b/nothing.png").write_bytes(b"")
    with pytest.raises(ShoalError) as caught:
        load_image_folder("d")
    named = [line.split()[0] for line in str(caught.value).splitlines()[:-1]]
    assert named == ["d/b/cut.jpg", "d/b/nothing.png", "d/b/page.jpg"]
    with pytest.raises(ShoalError, match=r"cut\.jpg"):
        load_image_folder("d", check=False, val_fraction=0)[0][2]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header_alone(side):
    tree("d/a/1.png", "d/b/huge.png")
    content = bytearray(Path("d/b/huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("d/b/huge.png").write_bytes(content)
    with pytest.raises(ShoalError, match=r"huge\.png has more than data\.max_pixels=120000000"):
        load_image_folder("d")


def idx_files():
    files = {}
    for part, count in (("train", 5), ("t10k", 3)):
        images = np.repeat(np.arange(count, dtype=np.uint8) * 50, 28 * 28).tobytes()
        files[f"{part}-images-idx3-ubyte"] = struct.pack(">4I", 0x803, count, 28, 28) + images
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, count) + bytes(range(count))
    return files


@pytest.fixture
def mirror(monkeypatch):
    Path("mirror").mkdir()
    for name, content in idx_files().items():
        Path("mirror", f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(fashion_mnist._SHA256, name, hashlib.sha256(content).hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("sys.stderr", io.StringIO())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="mirror")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fashion_mnist_is_read_from_a_folder_or_downloaded_once(mirror):
    local = fashion_mnist.load_fashion_mnist("mirror")
    fashion_mnist.load_fashion_mnist(url=mirror)
    Path("mirror").rename("gone")
    for train, test in (local, fashion_mnist.load_fashion_mnist(url=mirror)):
        assert (len(train), len(test), test[2][1], test[2][0].shape) == (5, 3, 2, (3, 32, 32))
        assert test[2][0][0, 0, 0].item() == pytest.approx((100 / 255 - 0.485) / 0.229, abs=1e-5)


def test_a_damaged_fashion_mnist_file_is_named_and_not_kept(mirror):
    name = "t10k-images-idx3-ubyte"
    Path("mirror", f"{name}.gz").write_bytes(gzip.compress(idx_files()[name][:-1]))
    with pytest.raises(ShoalError, match=f"{name}.gz does not have the expected checksum"):
        fashion_mnist.load_fashion_mnist(url=mirror)
    assert not list(Path(".cache").rglob(f"{name}*"))
    with pytest.raises(ShoalError, match=f"{name}.gz is not a whole IDX file"):
        fashion_mnist.load_fashion_mnist("mirror")


@pytest.mark.parametrize(
    ("folders", "fix"),
    [
        (["first", "second"], "Try data.path=tree/first"),
        ([".", "val"], "Try data.val_path=tree/val"),
        (["Pets"], "Try data.path=tree/Pets"),
    ],
)
def test_splits_and_wrappers_are_not_taken_for_classes(folders, fix, scratch):
    for folder in folders:
        make_photos(f"tree/{folder}", count=4)
    with pytest.raises(ShoalError, match=fix):
        load_image_folder("tree")


def test_every_folder_that_is_not_used_is_named(scratch):
    make_photos("tree/train", count=4)
    make_photos("tree/eval", count=4)
    with pytest.warns(ShoalWarning, match="tree/eval is not used"):
        load_image_folder("tree")


def test_doubled_splits_and_unlabelled_folders_are_no_classes(scratch):
    for folder in ("intel/seg_train/seg_train", "intel/seg_test/seg_test", "kaggle"):
        make_photos(folder, count=4)
    make_photos("intel/seg_pred", ["seg_pred"], 2)
    make_photos("kaggle", ["test"], 2)
    with pytest.warns(ShoalWarning, match="seg_test is not used.*data.val_path"):
        assert load_image_folder("intel")[0].classes == ["a", "b"]
    with pytest.warns(ShoalWarning, match="seg_pred is not used"):
        assert list(map(len, load_image_folder("intel", "intel/seg_test"))) == [4, 4]
    with pytest.warns(ShoalWarning, match="kaggle/test is taken for unlabelled"):
        assert load_image_folder("kaggle")[0].classes == ["a", "b"]


def test_a_dark_pgm_of_16_bits_stays_dark(scratch):
    Path("dark.pgm").write_bytes(b"P5 2 1 65535\n\x00\x00\x00\xff")
    assert image_io.read_image("dark.pgm", 100, 1).getpixel((1, 0)) == (1, 1, 1)
