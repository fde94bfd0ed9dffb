import warnings

import pandas as pd
import pytest

import dtf_lab


def written(folder, *files):
    for number, codes in enumerate(files):
        (folder / f"{number}.csv").write_text("code,y\n" + "".join(f"{c},1\n" for c in codes))
    return folder


@pytest.mark.parametrize("spread", ["one block", "blocks", "files"])
@pytest.mark.parametrize(
    "pair",
    [("0042", "42"), ("1.10", "1.1"), ("1E3", "1000"), ("+44", "44"), ("9" * 17, "9" * 16 + "8.0")],
)
def test_codes_that_are_read_as_one_number_earn_a_warning_whose_remedy_works(
    tmp_path, pair, spread
):
    folder = written(tmp_path, *([[c] for c in pair] if spread == "files" else [pair]))
    with pytest.warns(UserWarning, match=r"column 'code', both .* dtype="):
        dtf_lab.read(folder, blocksize=1 if spread == "blocks" else None)
    assert dtf_lab.read(folder, dtype={"code": str}).compute().code.tolist() == list(pair)


def test_a_word_that_is_read_as_a_gap_beside_true_gaps_earns_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="both 'NA' and '' are read as a gap"):
        dtf_lab.read(written(tmp_path, ["DE", "NA", "", "FR"]))


@pytest.mark.parametrize(
    "codes", [["01", "02", "10", "01"], ["3", "3.0", "2.50", "2.55"], ["1", "NA", ""], ["a", "NA"]]
)
def test_spellings_that_stay_apart_or_mean_the_same_earn_none(tmp_path, codes):
    with warnings.catch_warnings(action="error"):
        dtf_lab.read(written(tmp_path, codes))


@pytest.mark.parametrize("large", [2**24 + 1, 2**60 + 1])
def test_a_gap_does_not_let_float32_round_a_whole_number(tmp_path, large):
    frame = pd.DataFrame({"code": pd.array([large, None, 1], "Int64"), "y": 1})
    for data in (frame, written(tmp_path, [large, "", 1])):
        with pytest.raises(Exception, match=f"holds the integer {large}, which float32"):
            list(dtf_lab.to_dataset(data, label="y"))
