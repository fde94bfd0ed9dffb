"""Every kind of column: its export equals its encoder, and it comes back from JSON as it was."""

import json
import threading

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from dtf_lab.data.blocks import Mixture
from dtf_lab.data.encoding.codecs import CODECS
from dtf_lab.data.encoding.codecs.ids import HashedIds
from dtf_lab.data.encoding.columns import as_table
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.rows import Rows, new_order
from dtf_lab.data.feed.survey import EncodingRequest
from dtf_lab.data.feed.tasks import to_block
from dtf_lab.data.options import DataNeeds, FeedOptions
from dtf_lab.data.sources.engines import LocalEngine
from dtf_lab.data.sources.kinds import as_source
from dtf_lab.networks.export.raw_inputs import RawInputs
from tests.pictures import encoded, picture

NAN, ALONE = np.nan, {"features": {"c": "c"}}
DATES = pd.to_datetime(["2024-02-29 06:30", None, "1960-01-01 23:00"])
SECONDS = [1709188200, NAN, -315536400]
TEXTS = ["It's a  GOOD film, İyi!", None, "这部电影很好看", "Σίσυφος 👍\tx"]
WORDS = ["b", None, "12345678", "a\0", "é" * 300]
PICTURES = [encoded(picture(9, 6), kind) for kind in ("PNG", "BMP")]
ROBUST = DataNeeds("robust", "auto")
# The codec, the column, its options, and the column as a server gets it if that differs.
CASES = [
    ("Number", [1.5, NAN, -3], {}, None),
    ("Number", [True, False, True], {}, [1, 0, 1]),
    ("Number", [2**40 + 1, 0, -1], ALONE, None),
    ("Number", [[1, 2], [NAN, 5], [0, 1]], {}, None),
    ("Number", DATES, {}, SECONDS),
    ("Number", pd.to_timedelta([1, None, 90], unit="m"), {}, [60, NAN, 5400]),
    ("RobustNumber", [1.5, NAN, 1e300], {"normalize": "robust"}, None),
    ("RobustNumber", [0, 0, 7.5, NAN, 0, 99], {"needs": ROBUST}, None),
    ("RobustNumber", DATES, {"needs": ROBUST}, SECONDS),
    ("Ngrams", TEXTS, {"text": "c"}, [text or "" for text in TEXTS]),
    ("Ngrams", TEXTS, {"text": "c", "max_length": {"c": 5}}, [text or "" for text in TEXTS]),
    ("Calendar", DATES, {"calendar": "c"}, SECONDS),
    ("PaddedNumbers", [[1.5], [], [1, 2, 3]], {"max_length": 2}, [[1.5, NAN], [NAN] * 2, [1, 2]]),
    ("PaddedNumbers", [[4], [], [1, 2, 3]], {"max_length": 2, **ALONE}, [[4, 0], [0, 0], [1, 2]]),
    ("Category", ["b", None, "é"], {}, ["b", "", "é"]),
    ("Category", [12, NAN, 3], {"categories": "c"}, None),
    ("Category", [2**60, 2**60 + 1, 3], {"categories": "c"}, None),
    ("Strings", ["b", None, "é"], ALONE, ["b", "", "é"]),
    ("HashedIds", WORDS, {"hash_ids": {"c": 2**40}}, [word or "" for word in WORDS]),
    ("HashedIds", [2**63 - 1, 0, -1], {"hash_ids": {"c": 999}}, None),
    (
        "HashedIds",
        [["a"], [], [*"bac"]],
        {"hash_ids": {"c": 99}, "max_length": 2},
        [["a", ""], ["", ""], [*"ba"]],
    ),
    ("Image", PICTURES, {"images": {"c": (6, 9)}}, None),
    ("Ids", ["b", None, "a"], {"ids": "c"}, ["b", "", "a"]),
    ("Ids", [2**53 + 1, 2**53, -1], {"ids": "c"}, None),
    ("Ids", [["a"], [], [*"bac"]], {"ids": "c", "max_length": 2}, [["a", ""], ["", ""], [*"ba"]]),
    ("Ids", [[7], [], [8, 7]], {"ids": "c", "max_length": 2}, [[7, -1], [-1, -1], [8, 7]]),
]


def test_every_kind_of_feature_has_a_case():
    others = {"ClassLabel", "Tensor", "Fractions"}  # One is no feature, and two are only arrays.
    assert {case[0] for case in CASES} | others == {codec.__name__ for codec in CODECS}


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("codec", "values", "options", "served"), CASES)
def test_an_export_equals_its_encoder(codec, values, options, served, normalize):
    frame, stop = pd.DataFrame({"c": values}), threading.Event()
    given = {"normalize": normalize, **options}
    needs = given.pop("needs", None)
    options = FeedOptions.parse(given)
    how = {"request": EncodingRequest(needs=needs or DataNeeds()), "order": new_order(options)}
    rows = Rows.open(as_source(frame), options, LocalEngine(), stop, **how)
    encoding = rows.survey.encoding.with_moments(rows.moments(stop))
    assert [type(column).__name__ for column in encoding.columns] == [codec]
    assert Encoding.from_json(json.loads(json.dumps(encoding.to_json()))) == encoding
    block = to_block(as_table(frame), encoding, []).block
    (expected,) = Mixture([block], None).take(encoding, 0, len(frame))
    inputs = RawInputs(encoding)
    serve = tf.function(lambda raw: inputs.encode({"c": raw}), [inputs.specs()["c"]])
    (found,) = serve(tf.constant(served or values, inputs.specs()["c"].dtype))
    assert found.dtype == encoding.fields[0].dtype and found.shape == expected.shape
    if expected.dtype == np.float32:
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, equal_nan=False)
    else:
        assert found.numpy().tolist() == expected.tolist()


def test_the_hash_of_ids_never_changes_and_spreads_them_evenly():
    def rows(values, size):
        column = HashedIds("c", size=size, holds="text" if isinstance(values[0], str) else "int")
        return column.encode(pd.Series(values), None)

    assert [*rows(["user-1", "x" * 20], 10**6), *rows([7], 10**6)] == [525175, 359198, 427036]
    for values in (np.arange(0, 10**7, 1000), [f"user-{n}" for n in range(10_000)]):
        counts = np.bincount(rows(values, 12))
        assert counts[:2].tolist() == [0, 0] and 900 < counts[2:].min() <= counts.max() < 1100
