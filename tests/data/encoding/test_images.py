import shutil
import struct

import dask
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import dtf_lab
from dtf_lab.data.encoding import image_ops
from dtf_lab.readers.images.loading import ImageLoader
from tests.pictures import class_folders, encoded, picture

SHOWN = picture(40, 30)
KINDS = {
    "JPEG": ["RGB", "L", "CMYK"],
    "PNG": ["RGB", "RGBA", "L", "LA", "P", "1", "I;16"],
    "BMP": ["RGB", "L", "P", "1"],
    "GIF": ["P", "L"],
    "WEBP": ["RGB", "RGBA"],
}
# By EXIF's number, how the picture is stored so that a viewer shows it upright.
STORED = dict(zip(range(2, 9), [0, 3, 1, 5, 2, 6, 4], strict=True))
IMAGES = {"images": {"path": (16, 16)}, "label": "label"}


@pytest.fixture(scope="module")
def served():
    def pixels(content):
        return image_ops.pixels(content, 12, 50, tf)

    return tf.function(pixels, [tf.TensorSpec((), tf.string)], autograph=False)


def require_shown_and_served_alike(content, shown, served):
    ours = ImageLoader.current().pixels(content, 12, 50).astype(float)
    assert np.abs(ours - np.asarray(shown.convert("RGB").resize((50, 12)))).mean() < 8
    assert np.abs(served(content).numpy() - ours).max() <= 2


@pytest.mark.parametrize(("kind", "mode"), [(k, m) for k, modes in KINDS.items() for m in modes])
def test_every_format_and_colour_mode_is_read_and_served_alike(served, kind, mode):
    shown = SHOWN.convert("L" if mode == "I;16" else mode)
    image = Image.fromarray(np.asarray(shown).astype("uint16") * 257) if mode == "I;16" else shown
    if mode == "RGBA":
        image.putalpha(200)
        shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    require_shown_and_served_alike(encoded(image, kind), shown.convert("RGB"), served)


@pytest.mark.parametrize("kind", ["GIF", "PNG"])
def test_a_clear_colour_of_a_palette_is_white(served, kind):
    stripes = Image.fromarray(np.repeat(np.uint8([[0, 1]] * 30), 20, 1)).convert("P")
    stripes.putpalette([200, 0, 0, 0, 0, 0])
    shown = stripes.copy()
    shown.putpalette([200, 0, 0, 255, 255, 255])
    content = encoded(stripes, kind, transparency=1, comment=b"a note")
    require_shown_and_served_alike(content, shown, served)


def exif_with(main, thumbnail=b""):
    """Each is the entries of a directory."""
    following = struct.pack("<I", 14 + len(main) if thumbnail else 0)
    directories = (struct.pack("<H", len(own) // 12) + own for own in (main, thumbnail))
    return b"Exif\0\0II*\0\x08\0\0\0" + following.join(directories) + bytes(4)


TURNED, AS_LONG = (struct.pack("<HHII", 0x112, kind, 1, 6) for kind in (3, 4))
ODD_RESOLUTION = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")


@pytest.mark.parametrize(
    ("turned", "options"),
    [
        (True, {"exif": exif_with(AS_LONG)}),
        (True, {"exif": exif_with(TURNED + ODD_RESOLUTION)}),
        (True, {"xmp": b'<rdf:Description tiff:Orientation="6"/>'}),
        (False, {"exif": exif_with(ODD_RESOLUTION, TURNED)}),
    ],
)
def test_only_the_main_picture_s_orientation_counts_however_it_is_stored(served, turned, options):
    stored = SHOWN.transpose(STORED[6]) if turned else SHOWN
    require_shown_and_served_alike(encoded(stored, "JPEG", **options), SHOWN, served)


def test_a_truncated_jpeg_is_not_served(served):
    content = encoded(picture(400, 300), "JPEG")
    np.testing.assert_array_equal(served(content[:-2]), served(content))
    with pytest.raises(tf.errors.InvalidArgumentError, match="truncated"):
        served(content[: len(content) // 2])


@pytest.mark.parametrize("width", [60, 131, 333, 901])
def test_a_large_jpeg_is_decoded_at_the_same_smaller_scale_in_the_export(width):
    content = encoded(picture(width, width * 3 // 4), "JPEG")
    ours = ImageLoader.current().pixels(content, 24, 32, drafts=True).astype(float)
    assert np.abs(image_ops.pixels(tf.constant(content), 24, 32, tf, True) - ours).max() <= 2
    assert np.abs(ImageLoader.current().pixels(content, 24, 32) - ours).mean() < 5


def test_no_image_is_left_out_of_a_folder(tmp_path):
    names = ["oak/_DSC1.JPG", "oak/scan.tif", "_other/a.png", "../disk/ash/b.png", "oak/bare"]
    for name in names:
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        SHOWN.save(path, None if path.suffix else "PNG")
    (tmp_path / "set/ash").symlink_to(tmp_path / "disk/ash")
    (tmp_path / "set/oak/again").symlink_to(tmp_path / "set")
    for path in (tmp_path / "set", f"{tmp_path}/set/*"):
        rows = dtf_lab.read(path).compute()
        assert rows.label.value_counts().to_dict() == {"oak": 3, "_other": 1, "ash": 1}
    assert len(next(iter(dtf_lab.to_dataset(rows, **IMAGES)))[1]) == 5
    (tmp_path / "set/oak/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"phone\.heic: it is no JPEG"):
        list(dtf_lab.to_dataset(dtf_lab.read(tmp_path / "set"), **IMAGES))


def test_images_in_a_zip_are_read(tmp_path):
    archive = shutil.make_archive(tmp_path / "photos", "zip", class_folders(tmp_path / "all", 2))
    rows = dtf_lab.read(f"zip://::{archive}").compute()
    assert set(rows.label) == {path.name for path in (tmp_path / "all").iterdir()}
    assert len(next(iter(dtf_lab.to_dataset(rows, **IMAGES)))[1]) == 4


@pytest.mark.parametrize("side", [22400, 7000])
def test_a_size_that_no_memory_could_hold_is_refused(cluster, side):
    rows = pd.DataFrame({"path": [encoded(SHOWN, "PNG")] * 9000, "y": np.arange(9000) / 7})
    with pytest.raises(ValueError, match=rf"images.*{side}"):
        cluster.fit(dtf_lab.tabular(), rows, label="y", images={"path": (side, side)})


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(("kind", "order"), [("JPEG", "<"), ("WEBP", ">")])
def test_an_image_is_turned_as_a_viewer_would(served, orientation, kind, order):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = order, orientation
    content = encoded(SHOWN.transpose(STORED[orientation]), kind, exif=exif.tobytes())
    require_shown_and_served_alike(content, SHOWN, served)


def test_a_folder_gives_paths_and_labels_or_says_what_is_unclear(tmp_path):
    folder = class_folders(tmp_path / "all/train", 3)
    (folder / "across/Thumbs.db").write_bytes(b"x")
    rows = dtf_lab.read(folder).compute()
    assert list(rows) == ["path", "label"] and rows.label.value_counts().tolist() == [3, 3]
    assert list(dtf_lab.read(folder / "across", format="images")) == ["path"]
    class_folders(tmp_path / "all/test", 1)
    with pytest.raises(ValueError, match="unclear which are the classes"):
        dtf_lab.read(tmp_path / "all")
    SHOWN.save(folder / "stray.png")
    with pytest.raises(ValueError, match=r"stray\.png lies beside the folders"):
        dtf_lab.read(folder)
    assert len(dtf_lab.read(f"{folder}/*/*")) == 6


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is no JPEG"),
        (encoded(SHOWN, "JPEG")[:-200], "truncated"),
        (None, "there is no such file"),
        (encoded(Image.new("1", (8000, 8000)), "PNG"), "more than 50,000,000 pixels"),
    ],
    ids=["empty", "cut short", "missing", "huge"],
)
def test_a_bad_file_is_named_or_else_skipped_and_counted(tmp_path, cluster, content, cause):
    bad = class_folders(tmp_path, 4) / "across/bad.jpg"
    bad.write_bytes(content or b"")
    rows = dtf_lab.read(tmp_path)
    if content is None:
        bad.unlink()
    with pytest.raises(ValueError, match=rf"bad\.jpg: .*{cause}.*skip-unreadable"):
        cluster.prepare(rows, **IMAGES)
    skipping = dask.config.set({"dtf.images.skip-unreadable": True})
    with skipping, pytest.warns(UserWarning, match=r"1 image was left out, such as .*bad\.jpg"):
        prepared = cluster.prepare(rows, **IMAGES)
    assert "8 rows, 6." in repr(prepared), "a pixel takes three bytes"
    prepared.release()


def test_bytes_come_from_parquet_and_tfrecords_and_are_never_one_hot(tmp_path):
    contents = [encoded(picture(9, 9, seed), "PNG") for seed in range(5)]
    pd.DataFrame({"path": contents, "label": range(5)}).to_parquet(tmp_path / "a.parquet")
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for number, content in enumerate(contents):
            example = tf.train.Example()
            example.features.feature["path"].bytes_list.value.append(content)
            example.features.feature["label"].int64_list.value.append(number)
            writer.write(example.SerializeToString())
    for path in tmp_path.iterdir():
        ((x, _),) = dtf_lab.to_dataset(path, label="label", images={"path": (9, 9)}, shuffle=False)
        np.testing.assert_array_equal(x["path"][3], picture(9, 9, 3))
        with pytest.raises(ValueError, match="holds encoded images"):
            dtf_lab.to_dataset(path, label="label")


@pytest.mark.slow
def test_a_folder_on_s3_is_read_with_its_keys(tmp_path, s3, cluster):
    import s3fs

    for path in class_folders(tmp_path / "a", 4).glob("*/*"):
        s3fs.S3FileSystem(**s3).pipe(
            f"lab/pictures/{path.parent.name}/{path.name}", path.read_bytes()
        )
    rows = dtf_lab.read("s3://lab/pictures", storage_options=s3)
    trained = cluster.fit(dtf_lab.tabular(), rows, **IMAGES)
    assert len(cluster.predict(trained, rows).dropna()) == 8
    trained.save(tmp_path / "saved")
    assert s3["secret"] not in (tmp_path / "saved/dtf.json").read_text()


@pytest.mark.slow
def test_tabular_learns_from_images_beside_other_columns_and_serves_them(tmp_path, cluster):
    rows = dtf_lab.read(class_folders(tmp_path / "a", 100)).compute().assign(size=1.5)
    trained = cluster.fit(dtf_lab.tabular(), rows, epochs=12, batch_size=8, mode="sync", **IMAGES)
    assert cluster.evaluate(trained, rows)["accuracy"] > 0.95
    trained.save(tmp_path / "saved")
    moved = rows.assign(path=rows.path.str.removeprefix(str(tmp_path)))[::9]

    def found(part):
        return part.assign(path=str(tmp_path) + part.path).drop(columns="label")

    here = dtf_lab.load(tmp_path / "saved").predict(moved, "label", found)
    pd.testing.assert_frame_equal(
        cluster.predict(trained, moved, "label", found).compute(), here, atol=1e-5
    )
    trained.export(tmp_path / "served")
    contents = [(tmp_path / path[1:]).read_bytes() for path in moved.path]
    serve = tf.saved_model.load(str(tmp_path / "served")).signatures["serving_default"]
    answers = serve(path=tf.constant(contents), size=tf.constant(moved["size"]))
    np.testing.assert_allclose(answers["prediction"][:, 0], here.prediction, atol=5e-3)


@pytest.mark.slow
def test_augmentation_draws_afresh_in_each_epoch_and_on_each_worker(tmp_path, cluster):
    def note(x):
        (tmp_path / f"seen-{x.sum()}").touch()
        return x

    class Witness(keras.Layer):
        def call(self, x):
            return tf.reshape(tf.numpy_function(note, [x], tf.float32), (-1, 768))

        def compute_output_shape(self, shape):
            return shape[0], 768

    turning = keras.layers.RandomRotation(0.4, seed=1)
    model = keras.Sequential([keras.Input((16, 16, 3)), turning, Witness(), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    rows = pd.DataFrame({"path": [encoded(SHOWN, "PNG")] * 3, "label": 1.0})
    cluster.fit(model, rows, epochs=3, mode="sync", seed=0, **IMAGES)
    assert len(list(tmp_path.glob("seen-*"))) == 9 + 3  # The trial runs a batch and its two parts.
