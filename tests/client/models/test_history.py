import pandas as pd
import pytest

from dtf_lab.client.models.history import history_frame


def test_a_column_counts_by_position_and_loc_by_epoch():
    history = history_frame([{"loss": 3.0}, {"loss": 2.0}, {"loss": 1.0}])
    for loss in (history["loss"], history.loss, dict(history.items())["loss"]):
        assert (loss[0], loss[1], loss[-1], loss[1:][0], loss.loc[1]) == (3, 2, 1, 2, 3)
        assert (list(loss[:2]), list(loss[loss < 3]), loss.idxmin()) == ([3, 2], [2, 1], 3)
    with pytest.raises(IndexError):
        history["loss"][3]
    assert history.loc[1, "loss"] == history.loc[1]["loss"] == 3
    plain = pd.DataFrame({"loss": [3.0, 2.0, 1.0]}, pd.RangeIndex(1, 4, name="epoch"))
    pd.testing.assert_frame_equal(history, plain)
    assert history.to_dict() == plain.to_dict() and repr(history.loss) == repr(plain.loss)
