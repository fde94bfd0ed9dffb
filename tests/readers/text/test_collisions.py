import warnings

import pandas as pd
import pytest

import dtf_lab


def written(folder, *files):
    for number, codes in enumerate(files):
        (folder / f"{number}.csv").write_text("code,y\n" + "".join(f"{c},1\n" for c in codes))
    return folder


def codes_in(folder, **options):
    with warnings.catch_warnings(action="error"):
        return dtf_lab.read(folder, **options).compute().code


@pytest.fixture(params=["one block", "blocks", "files"])
def spread(request, tmp_path):
    def read(codes, **options):
        folder = written(tmp_path, *([[c] for c in codes] if request.param == "files" else [codes]))
        return codes_in(folder, blocksize=1 if request.param == "blocks" else None, **options)

    return read


@pytest.mark.parametrize("codes", [["0042", "42"], ["7", "19", "007"]])
def test_whole_numbers_with_zeros_in_front_of_some_are_codes(spread, codes):
    assert spread(codes).tolist() == codes


@pytest.mark.parametrize(
    "pair", [("1.10", "1.1"), ("1E3", "1000"), ("+44", "44"), ("9" * 17, "9" * 16 + "8.0")]
)
def test_other_spellings_of_one_number_ask_whether_they_are_the_same(spread, pair):
    with pytest.raises(ValueError, match=r"column 'code' holds both .* dtype="):
        spread(pair)
    assert spread(pair, dtype={"code": str}).tolist() == list(pair)
    assert spread(pair, dtype={"code": float}).tolist() == [float(pair[0])] * 2


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["01", "02", "10", "01"], [1, 2, 10, 1]),
        (["3", "3.0", "2.50", "2.55"], [3, 3, 2.5, 2.55]),
        (["1", "NA", ""], [1, -1, -1]),
    ],
)
def test_spellings_that_stay_apart_or_mean_the_same_are_numbers(tmp_path, codes, expected):
    assert codes_in(written(tmp_path, codes)).fillna(-1).tolist() == expected


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["DE", "NA", "", "FR"], ["DE", "NA", "gap", "FR"]),
        (["DE", "NA", "FR"], ["DE", "NA", "FR"]),
        (["Basic", "None", "?"], ["Basic", "None", "gap"]),
        (["oak", "NA", "elm"], ["oak", "gap", "elm"]),
    ],
)
def test_a_word_is_a_gap_only_where_it_can_be_the_files_mark_for_one(tmp_path, codes, expected):
    assert codes_in(written(tmp_path, codes)).fillna("gap").tolist() == expected


@pytest.mark.parametrize("large", [2**24 + 1, 2**60 + 1])
def test_a_gap_does_not_let_float32_round_a_whole_number(tmp_path, large):
    frame = pd.DataFrame({"code": pd.array([large, None, 1], "Int64"), "y": 1})
    for data in (frame, written(tmp_path, [large, "", 1])):
        with pytest.raises(Exception, match=f"holds the integer {large}, which float32"):
            list(dtf_lab.to_dataset(data, label="y"))
