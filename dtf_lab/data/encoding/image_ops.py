"""What `Opening.pixels` does with Pillow, as TensorFlow ops for an export."""

from __future__ import annotations

from typing import Any

# EXIF's entry for the orientation in either byte order, and where its value then follows.
_ORIENTATION = ((b"\x01\x12\x00\x03\x00\x00\x00\x01", 1), (b"\x12\x01\x03\x00\x01\x00\x00\x00", 0))
_TRANSPOSED, _MIRRORED, _UPSIDE_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)


def _number(content: Any, start: Any, length: int, tf: Any) -> Any:
    return tf.io.decode_raw(tf.strings.substr(content, start, length), tf.int32, fixed_length=4)[0]


def _with_palette(content: Any, tf: Any) -> Any:
    """TensorFlow takes the places in a bitmap's palette for shades of grey."""
    table = tf.strings.substr(content, 14 + _number(content, 14, 4, tf), 1024)
    colors = tf.reshape(tf.io.decode_raw(table, tf.uint8, fixed_length=1024), (256, 4))
    return tf.gather(colors[:, 2::-1], tf.cast(tf.io.decode_bmp(content)[..., 0], tf.int32))


def _decoded(content: Any, tf: Any) -> Any:
    def begins(mark: bytes) -> Any:
        return tf.equal(tf.strings.substr(content, 0, len(mark)), mark)

    def bitmap() -> Any:
        indexed = tf.equal(_number(content, 28, 2, tf), 8)
        return tf.cond(
            indexed, lambda: _with_palette(content, tf), lambda: tf.io.decode_bmp(content)
        )

    cases = [
        (begins(b"\xff\xd8"), lambda: tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")),
        (begins(b"BM"), bitmap),
        (begins(b"RIFF"), lambda: tf.io.decode_webp(content)[0]),
    ]
    image = tf.case(cases, lambda: tf.io.decode_image(content, 3, expand_animations=False))
    return tf.ensure_shape(image[..., :3], (None, None, 3))


def _upright(image: Any, content: Any, tf: Any) -> Any:
    orientation = tf.constant(0)
    for entry, place in _ORIENTATION:
        after = tf.concat([tf.strings.split(content, entry, maxsplit=1)[1:], [b""]], 0)[0]
        value = tf.io.decode_raw(after, tf.uint8, fixed_length=2)[place]
        orientation = tf.maximum(orientation, tf.cast(value, tf.int32))

    def turned(image: Any, orientations: tuple[int, ...], change: Any) -> Any:
        wanted = tf.reduce_any(tf.equal(orientation, orientations))
        return tf.cond(wanted, lambda: change(image), lambda: image)

    image = turned(image, _TRANSPOSED, tf.image.transpose)
    return turned(
        turned(image, _MIRRORED, tf.image.flip_left_right), _UPSIDE_DOWN, tf.image.flip_up_down
    )


def pixels(content: Any, height: int, width: int, tf: Any) -> Any:
    image = _upright(_decoded(content, tf), content, tf)
    # Pillow scales one way and then the other, and rounds to bytes after each.
    for size in ((tf.shape(image)[0], width), (height, width)):
        image = tf.floor(tf.image.resize(image, size, antialias=True) + 0.5)
    return image
