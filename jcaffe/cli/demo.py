"""``jcaffe demo``: train LeNet on the sample that ships with jcaffe."""

import argparse
import contextlib
import shlex
import shutil
import tempfile
from pathlib import Path

import jcaffe
from jcaffe import sample
from jcaffe.cli import devices, train
from jcaffe.cli.flags import add_flag
from jcaffe.errors import Error

CONFIG_DIRECTORY = Path("configs", "lenet")

# No blank lines: if this is redirected to the log, one would stop Caffe's parse_log.py.
_NEXT_STEPS = """What to try next:
  {cd_command}
  jcaffe summary {config}/train_test.prototxt          # the layers and their costs
  jcaffe check --model {config}/train_test.prototxt    # each backward against autodiff
  jcaffe time --model {config}/train_test.prototxt     # the time of each layer
  jcaffe train --solver {config}/solver.prototxt       # again, after you edit the net"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(
        parser, "out", metavar="DIR", help="a new directory for the configs, data and snapshot"
    )
    devices.add_device_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    train_parser = argparse.ArgumentParser()
    train.add_flags(train_parser)
    # Flags that are already in the namespace keep their values.
    args = train_parser.parse_args(["--solver", str(CONFIG_DIRECTORY / "solver.prototxt")], args)
    with (
        contextlib.nullcontext(args.out) if args.out else tempfile.TemporaryDirectory() as directory
    ):
        _copy_demo_files(Path(directory))
        with contextlib.chdir(directory):
            train.run_command(args)
    if args.out:
        cd_command = f"cd {shlex.quote(args.out)}"
    else:
        cd_command = (
            "jcaffe demo --out lenet && cd lenet  # the same, but keeps the files and snapshot"
        )
    print(_NEXT_STEPS.format(cd_command=cd_command, config=CONFIG_DIRECTORY.as_posix()))
    return 0


def _copy_demo_files(directory: Path) -> None:
    """Copy the nets, solver and sample into ``directory``, at the paths that they refer to."""
    if directory.is_dir() and any(directory.iterdir()):
        raise Error(f"--out {directory}: the directory is not empty")
    package = Path(jcaffe.__file__).parent
    # The configs are inside the package in a wheel, and next to it in a checkout.
    source = (
        package / CONFIG_DIRECTORY
        if (package / CONFIG_DIRECTORY).is_dir()
        else package.parent / CONFIG_DIRECTORY
    )
    (directory / CONFIG_DIRECTORY).mkdir(parents=True)
    for path in source.glob("*.prototxt"):
        shutil.copyfile(path, directory / CONFIG_DIRECTORY / path.name)
    (directory / "sample").mkdir()
    for path in (sample.TRAIN, sample.TEST, sample.TRAIN.with_name("README.md")):
        shutil.copyfile(path, directory / "sample" / path.name)
    for path in (sample.TRAIN, sample.TEST):
        (directory / CONFIG_DIRECTORY / f"{path.stem}.txt").write_text(f"sample/{path.name}\n")
