"""The configurations that ship with jcaffe, and third-party solvers and solver states."""

import csv
import itertools

import jax
import numpy as np
import pytest

from jcaffe import Net, Solver, formats
from jcaffe.errors import FormatError
from tests.support.compare import assert_close
from tests.support.training import INPUT_LAYER, ROOT, format_loss_head, get_training_batch

NAMES = ("autoencoder", "cifar_quick", "lstm", "maxout", "siamese")


def load_shipped_solver(name, **options):
    path = ROOT / "configs" / name / "solver.prototxt"
    return Solver.from_prototxt(path, root=ROOT, snapshot_after_train=False, **options)


@pytest.mark.parametrize("name", NAMES)
def test_shipped_config_reduces_test_loss(name):
    solver = load_shipped_solver(name, test_iter=3, test_interval=40)
    solver.solve(iterations=41, show=None)
    before, after = solver.history.tests[0]
    assert after.loss < 0.8 * before.loss


@pytest.mark.parametrize("name", ["vit", "char_lm"])
def test_shipped_transformer_reduces_training_loss(name):
    solver = load_shipped_solver(name, test_iter=())
    run, losses = solver.init(), []
    for batch in itertools.islice(solver.net.batches(), 15):
        run, metrics = solver.step(run, batch)
        losses.append(metrics["loss"])
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "maxout"])
def test_loss_matches_caffe(caffe, name, workdir):
    solver = load_shipped_solver(name, test_iter=1)
    run = solver.init()
    solver.net.save("first.caffemodel", run.params, run.state)
    flags = f"-model=configs/{name}/train_test.prototxt -weights=first.caffemodel -iterations=1"
    log = caffe.run_tool("caffe", "test", *flags.split()).stderr
    assert_close(solver.test(run).loss, float(log.partition("] Loss: ")[2].split()[0]))


def test_lenet_in_mixed_precision():
    options = {"max_iter": 150, "test_interval": 150, "test_initialization": False}
    accuracies = []
    for dtype in (None, "bfloat16"):
        solver = load_shipped_solver("lenet", compute_dtype=dtype, **options)
        run = solver.solve(show=None)
        assert {
            leaf.dtype.name for leaf in jax.tree.leaves((run.params, run.opt.rule.history))
        } == {"float32"}
        accuracies.append(solver.history.tests[0][-1].outputs["accuracy"])
    assert accuracies[0] > 0.75
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.02)

    deploy = Net.from_prototxt(ROOT / "configs/lenet/deploy.prototxt")
    images = next(solver.test_nets[0].batches())
    predicted = deploy.apply(run.params, run.state, {"data": images["data"]})[0]["prob"]
    assert np.mean(np.argmax(predicted, 1) == images["label"]) > 0.65


def test_every_stock_solver_of_the_corpus_is_accepted(shared):
    with open(shared / "corpus/manifest.tsv") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == "solver"]
    no_nets = {"net": "", "train_net": "", "test_net": (), "test_iter": (), "test_state": ()}
    tiny = formats.parse_net(INPUT_LAYER + format_loss_head("data"))
    assert len(rows) > 10
    for row in rows:
        path = shared / "corpus" / row["path"]
        try:
            solver = Solver.from_prototxt(path, net_param=tiny, **no_nets)
        except FormatError as error:
            assert row["non_stock"] != "-" and "has no field" in str(error)
            continue
        run = jax.eval_shape(solver.init, jax.random.key(0))
        jax.eval_shape(solver.step, run, get_training_batch(0, solver.settings.iter_size))


@pytest.mark.parametrize(
    ("directory", "solver_file", "net", "state", "image"),
    [
        (
            "everpeace+caffe/examples/cifar10",
            "cifar10_quick_solver_lr1.prototxt",
            "cifar10_quick_train_test.prototxt",
            "cifar10_quick_iter_5000.solverstate",
            (3, 32, 32),
        ),
        (
            "BXuan694+Caffe/examples/cifar10",
            "cifar10_full_solver.prototxt",
            "cifar10_full_train_test.prototxt",
            "cifar10_full_iter_60000.solverstate.h5",
            (3, 32, 32),
        ),
        (
            "JachinShen+deploy-pycaffe",
            "../BVLC+caffe/examples/mnist/lenet_solver.prototxt",
            "lenet_deploy.prototxt",
            "lenet_iter_10000.solverstate",
            None,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no loss")
def test_corpus_solver_states_resume(shared, directory, solver_file, net, state, image):
    directory = shared / "corpus" / directory
    shapes = {"data": (2, *image), "label": (2,)} if image else {}
    solver = Solver.from_prototxt(
        directory / solver_file, net=directory / net, shapes=shapes, test_iter=()
    )
    run, stored = solver.restore(directory / state), formats.read_solver_state(directory / state)
    assert f"_iter_{run.iter}." in state
    (history,) = run.opt.rule.history
    actual = [np.ravel(ref.read(history, {})) for ref in solver.net.plan.parameter_refs]
    assert_close(actual, [blob.data.ravel() for blob in stored.history], 0)
    inputs = {name: np.ones(shape, np.float32) for name, shape in solver.net.inputs.items()}
    after, metrics = solver.step(run, inputs)
    assert after.iter == stored.iter + 1
    assert np.isfinite(metrics["loss"])
