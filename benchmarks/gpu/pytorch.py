"""PyTorch's sides, eager and compiled: channels last, a fused optimiser, and folded BatchNorm."""

import gc

import torch

from benchmarks.sides.pytorch import Model, fold_batch_norms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def prepare_sides(directory, job, precision, batches):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    for side in ("eager", "compiled"):
        yield side, *prepare_side(directory, job, precision, batches, side)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def prepare_side(directory, job, precision, batches, side):
    is_training, is_bfloat16 = job == "train", precision == "bfloat16"
    # Inference converts its weights once, which is faster than autocast.
    dtype = torch.bfloat16 if is_bfloat16 and not is_training else torch.float32
    model = Model(directory, job) if is_training else fold_batch_norms(Model(directory, job))
    model = model.to(DEVICE, dtype, memory_format=torch.channels_last)
    forward = torch.compile(model, mode="reduce-overhead") if side == "compiled" else model
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, fused=True)

    def to_device(array):
        x = torch.from_numpy(array).to(DEVICE, dtype)
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    inputs = [[to_device(batch[name]) for name in model.inputs] for batch in batches]

    def train(tensors):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_bfloat16):
            loss = forward(*tensors)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def run(count):
        with torch.inference_mode(not is_training):
            for index in range(count):
                tensors = inputs[index % len(inputs)]
                output = train(tensors) if is_training else forward(*tensors)
                if DEVICE == "cuda" and (job == "single" or index == count - 1):
                    torch.cuda.synchronize()
        return output

    return run(1).float().cpu().numpy(), run


def list_kernels(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(1)
    on_device = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return [(event.name, event.device_time) for event in on_device]
