"""jcaffe, through each of its interfaces except pycaffe."""

import functools

import jax
import numpy as np
import optax

import jcaffe

SCAN_STEPS = 4


def create_call(directory, job, variant):
    options = {"compute_dtype": "bfloat16"} if variant == "bfloat16" else {}
    if variant == "cached":
        jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    if job == "train":
        step = functools.partial(create_solver_step, donate=variant != "pure")
        return {"loop": create_optax_step, "scan": create_solver_scan}.get(variant, step)(
            directory, options
        )
    if variant == "dnn":
        return create_dnn_call(directory, job)
    net = jcaffe.Net.from_prototxt(directory / f"{job}.prototxt", **options)
    weights = net.load(directory / "weights.caffemodel")
    if variant == "loop":
        return lambda batch: np.asarray(net.apply(*weights, batch)[0][net.outputs[0]])
    predictor = functools.cache(lambda: net.predictor(*weights))  # Timed with the first call.
    return lambda batch: np.asarray(predictor()(batch)[net.outputs[0]])


def init_solver(directory, options):
    solver = jcaffe.Solver.from_prototxt(directory / "solver.prototxt", **options)
    params, state = solver.net.load(directory / "weights.caffemodel")
    return solver, solver.init(jax.random.key(0))._replace(params=params, state=state)


def create_solver_step(directory, options, donate):
    solver, run = init_solver(directory, options)

    def run_step(batch):
        nonlocal run
        run, metrics = solver.step(run, batch, donate=donate)
        return np.asarray(jax.block_until_ready((run, metrics["loss"]))[1])

    return run_step


def create_solver_scan(directory, options):
    solver, run = init_solver(directory, options)
    steps = jax.jit(functools.partial(jax.lax.scan, solver.step), donate_argnums=0)

    def run_steps(batch):
        nonlocal run
        run, metrics = steps(run, {k: np.stack([v] * SCAN_STEPS) for k, v in batch.items()})
        return np.asarray(jax.block_until_ready((run, metrics["loss"]))[1])[0]

    run_steps.steps = SCAN_STEPS
    return run_steps


def create_optax_step(directory, options):
    net = jcaffe.Net.from_prototxt(directory / "train.prototxt", "train")
    params, state = net.load(directory / "weights.caffemodel")
    sgd = optax.sgd(1e-6, momentum=0.9)
    carry = (params, state, sgd.init(params), jax.random.key(0))

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(carry, batch):
        params, state, optimiser_state, key = carry
        key, step_key = jax.random.split(key)
        grad_fn = jax.value_and_grad(net.loss, has_aux=True)
        (loss, (_, state)), grads = grad_fn(params, state, batch, key=step_key)
        updates, optimiser_state = sgd.update(grads, optimiser_state, params)
        return (optax.apply_updates(params, updates), state, optimiser_state, key), loss

    def run_step(batch):
        nonlocal carry
        carry, loss = jax.block_until_ready(train_step(carry, batch))
        return np.asarray(loss)

    return run_step


def create_dnn_call(directory, job):
    net = jcaffe.dnn.readNetFromCaffe(
        directory / f"{job}.prototxt", directory / "weights.caffemodel"
    )

    def run_forward(batch):
        for name, value in batch.items():
            net.setInput(value, name)
        return net.forward()

    return run_forward
