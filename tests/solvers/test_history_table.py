"""The HTML tables of a training history."""

import re

import numpy as np

from jcaffe.solvers import History, Record


def test_history_displays_last_scalar_records_with_escaped_names():
    train = [Record(index, 0.0, index / 2, 0.1, {"vector": np.ones(3)}) for index in range(25)]
    markup = History(train, [[Record(24, 0.0, None, None, {"<b>": 0.75})]])._repr_html_()
    rows = [re.findall(r">([^<]*)</t[dh]>", row) for row in markup.split("</tr>")[:-1]]
    assert rows[:2] == [["iteration", "learning rate", "loss"], ["15", "0.1000", "7.500"]]
    assert rows[11:] == [["iteration", "&lt;b&gt;"], ["24", "0.7500"]]
    assert "Training: last 10 of 25 records" in markup
