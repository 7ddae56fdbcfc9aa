"""Small sets, written as users bring them."""

import io
import json
import pickle
import struct

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from speedy_cifar.data.arrays import make_data


def arrays(n=30, shape=(32, 32, 3), classes=10, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(n, *shape), dtype=np.uint8), rng.permutation(n) % classes


def python2_pickle(pixels, labels, key):
    """As the official batches are: protocol 2, with byte strings for names and pixels."""

    def text(raw):
        return b"T" + struct.pack("<i", len(raw)) + raw

    def whole(number):
        return b"J" + struct.pack("<i", number)

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|")
    dtype += b"NNN" + whole(-1) * 2 + b"K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b")
    array += b"\x87R(K\x01" + b"".join(map(whole, pixels.shape)) + b"\x86" + dtype
    array += b"\x89" + text(pixels.tobytes()) + b"tb"
    numbers = b"](" + b"".join(map(whole, labels)) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(key.encode()) + numbers + b"u."


def write_cifar(folder, x, y, classes=10, form="bin"):
    """The last sixth is the test set. `form` is "bin", "py2" or a pickle protocol."""
    folder.mkdir(parents=True)
    *parts, test = np.split(np.arange(len(y)), 6)
    files = {f"data_batch_{i}": part for i, part in enumerate(parts, 1)} | {"test_batch": test}
    if classes == 100:
        files = {"train": np.concatenate(parts), "test": test}
    key = "labels" if classes == 10 else "fine_labels"
    for name, part in files.items():
        pixels, labels = x[part].transpose(0, 3, 1, 2).reshape(len(part), -1), y[part]
        if form == "bin":
            head = [labels] if classes == 10 else [labels // 5, labels]
            np.column_stack([*head, pixels]).astype(np.uint8).tofile(folder / f"{name}.bin")
        elif form == "py2":
            (folder / name).write_bytes(python2_pickle(pixels, labels.tolist(), key))
        else:
            (folder / name).write_bytes(pickle.dumps({"data": pixels, key: labels.tolist()}, form))
    return folder


def write_folders(folder, x, y, names=None):
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        path = folder / (names[label] if names else str(label)) / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    file.seek(0)
    return file


def write_parquet(path, x, y, names=None, column="label"):
    """As Hugging Face does: PNGs in a struct, and the class names in the schema."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = [{"bytes": encoded(Image.fromarray(image)).read(), "path": None} for image in x]
    features = {column: {"names": names, "_type": "ClassLabel"}} if names else {}
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({"img": images, column: y}, metadata=described), path, row_group_size=16
    )


def glyphs(characters, count=240):
    rng, images = np.random.default_rng(0), []
    for i in range(count):
        picture, font = Image.new("L", (16, 16)), ImageFont.load_default(int(rng.integers(12, 15)))
        place = tuple(8 + rng.integers(-1, 2, 2))
        ImageDraw.Draw(picture).text(place, characters[i % len(characters)], 200, font, "mm")
        images.append(np.asarray(picture) + rng.integers(0, 50, (16, 16), np.uint8))
    return make_data(np.stack(images), np.arange(count) % len(characters))
