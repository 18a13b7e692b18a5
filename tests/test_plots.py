import numpy as np
import pytest

from jcaffe import plots
from jcaffe.cli import main

pytest.importorskip("matplotlib")

LOG = """\
I0102 17:02:15.000000 1 solver.cpp:1] Solving net
I0102 17:02:15.100000 1 solver.cpp:1] Iteration 0, Testing net (#0)
I0102 17:02:15.200000 1 solver.cpp:1]     Test net output #0: top$_{1$ = 0.25
I0102 17:02:15.300000 1 solver.cpp:1] Iteration 0 (0 iter/s, 0.1s/20 iters), loss = 2.5
I0102 17:02:15.300000 1 solver.cpp:1] Iteration 0, lr = 0.01
I0102 17:02:16.300000 1 solver.cpp:1] Iteration 20 (20 iter/s, 1s/20 iters), loss = 1.5
"""


def test_history_plots_log_with_literal_output_names(tmp_path):
    (tmp_path / "run.log").write_text(LOG)
    panels = plots.history(tmp_path / "run.log").axes
    assert {p.get_title(): p.lines[0].get_xydata().tolist() for p in panels} == {
        "loss": [[0, 2.5], [20, 1.5]],
        "top$_{1$": [[0, 0.25]],
        "learning rate": [[0, 0.01]],
    }
    assert panels[2].lines[0].get_marker() == "o"  # A one-point line is otherwise invisible.
    assert main(["plot", str(tmp_path / "run.log")]) == 0
    assert (tmp_path / "run.log.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", str(tmp_path / "run.log"), str(tmp_path / "run.what")]) == 1
    assert len(list(tmp_path.iterdir())) == 2


def get_image_array(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return figure.axes[0].images[0].get_array()


def test_tiles_are_in_row_major_order():
    blob = np.arange(2 * 5 * 2 * 3).reshape(2, 5, 2, 3)
    grid = get_image_array(plots.activations(blob, 1))
    np.testing.assert_array_equal(grid[:2, 4:7], blob[1, 1])
    np.testing.assert_array_equal(grid[3:, :3], blob[1, 4])


def test_color_channels_default_to_bgr():
    weight = np.zeros((2, 3, 2, 2))
    weight[0, 0] = 4
    assert get_image_array(plots.filters(weight))[0, 0].tolist() == [0.5, 0.5, 1]
    assert get_image_array(plots.images(weight))[0, 0].tolist() == [0, 0, 1]


def test_large_weight_is_truncated_with_title():
    figure = plots.filters(np.ones((50, 20, 3, 3)))
    assert get_image_array(figure).shape == (63, 63)
    assert figure.axes[0].get_title() == "the first 16 x 16 of 50 x 20"
