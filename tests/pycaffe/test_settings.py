"""The timer, the log and the exports of `jcaffe.pycaffe`."""

import time

import jcaffe.pycaffe as caffe
from jcaffe.pycaffe import settings


def test_timer_counts_milliseconds_until_stopped(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([1.0, 1.25]).__next__)
    timer = caffe.Timer()
    timer.start()
    timer.stop()
    monkeypatch.undo()
    assert timer.ms == timer.ms == 250


def test_log_writes_to_stderr_until_disabled(capsys, monkeypatch):
    monkeypatch.setattr(settings, "_log_level", [])
    caffe.init_log(0)
    caffe.log("first")
    caffe.init_log(2)
    caffe.log("second")
    out, err = capsys.readouterr()
    assert not out and "first" in err and "second" not in err


def test_all_exported_names_exist():
    assert all(getattr(caffe, name) is not None for name in caffe.__all__)
    assert {"Python", "Convolution", "Data"} <= set(caffe.layer_type_list())
    assert caffe.pycaffe.Net is caffe._caffe.Net is caffe.Net
