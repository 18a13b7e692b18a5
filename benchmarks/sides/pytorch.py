"""PyTorch, running the same net as its users would write it, with the same weights."""

import json
import math

import numpy as np
import torch
from torch.nn import functional as F


class ExportedLRN(torch.autograd.Function):
    """PyTorch would export LRN as a chain of small operators; ONNX Runtime's own is faster."""

    @staticmethod
    def forward(context, x, size, alpha, beta, k):
        return F.local_response_norm(x, size, alpha, beta, k)

    @staticmethod
    def symbolic(graph, x, size, alpha, beta, k):
        return graph.op("LRN", x, size_i=size, alpha_f=alpha, beta_f=beta, bias_f=k)


class Layer(torch.nn.Module):
    """One entry of ``graph.json``; a method for each Caffe type."""

    def __init__(self, entry, weights):
        super().__init__()
        self.layer_type, self.cfg, self.in_place = entry["type"], entry["cfg"], entry["in_place"]
        self.bottoms, self.top, self.shape = entry["bottoms"], entry["top"], entry["shape"]
        self.window = entry["window"]
        blobs = {name: torch.from_numpy(weights[key]) for name, key in entry["blobs"].items()}
        if self.layer_type == "LSTM":
            self.lstm = torch.nn.LSTM(blobs["w_x"].shape[1], self.cfg["num_output"])
            for name, blob in (("weight_ih", "w_x"), ("weight_hh", "w_h"), ("bias_ih", "bias")):
                i, f, o, g = blobs[blob].chunk(4)
                getattr(self.lstm, f"{name}_l0").data = torch.cat([i, f, g, o])
            self.lstm.bias_hh_l0.data.zero_()
            return
        if self.layer_type == "MultiHeadAttention":  # One product yields the query, key and value.
            weight = torch.cat([blobs[f"{name}_weight"] for name in ("query", "key", "value")])
            key_bias = torch.zeros_like(blobs["query_bias"])
            bias = torch.cat([blobs["query_bias"], key_bias, blobs["value_bias"]])
            self.input_weight, self.input_bias = map(torch.nn.Parameter, (weight, bias))
            blobs = {"weight": blobs["output_weight"], "bias": blobs["output_bias"]}
        for name in ("weight", "bias"):
            self.register_parameter(
                name, torch.nn.Parameter(blobs[name]) if name in blobs else None
            )
        if self.layer_type == "BatchNorm":
            self.register_buffer("mean", blobs["mean"])
            self.register_buffer("variance", blobs["variance"])

    def forward(self, *xs):
        return getattr(self, self.layer_type)(*xs)

    def Convolution(self, x):
        _, stride, pad, dilation = self.window
        pad = [low for low, _ in pad]
        return F.conv2d(x, self.weight, self.bias, stride, pad, dilation, self.cfg["group"])

    def Deconvolution(self, x):
        _, stride, pad, dilation = self.window
        pad, group = [low for low, _ in pad], self.cfg["group"]
        return F.conv_transpose2d(x, self.weight, self.bias, stride, pad, 0, group, dilation)

    def Pooling(self, x):
        kernel, stride, pad, _ = self.window
        if self.cfg["pool"] == "AVE" and self.shape[2:] == [1, 1] and not pad[0][0]:
            return F.adaptive_avg_pool2d(x, 1)
        pool = F.max_pool2d if self.cfg["pool"] == "MAX" else F.avg_pool2d
        has_extra_padding = any(high > low for low, high in pad)
        return pool(x, kernel, stride, [low for low, _ in pad], ceil_mode=has_extra_padding)

    def InnerProduct(self, x):
        return F.linear(x.flatten(self.cfg["axis"]), self.weight, self.bias)

    def BatchNorm(self, x):
        use_batch_stats = self.training and not self.cfg["use_global_stats"]
        return F.batch_norm(
            x,
            self.mean,
            self.variance,
            self.weight,
            self.bias,
            use_batch_stats,
            0.001,
            self.cfg["eps"],
        )

    def LRN(self, x):
        lrn = ExportedLRN.apply if torch.onnx.is_in_onnx_export() else F.local_response_norm
        return lrn(x, *(self.cfg[name] for name in ("local_size", "alpha", "beta", "k")))

    def LSTM(self, x, cont):
        return self.lstm(x)[0]

    def MultiHeadAttention(self, x):
        projections = F.linear(x, self.input_weight, self.input_bias)
        query, key, value = (
            part.unflatten(2, (self.cfg["num_heads"], -1)).transpose(1, 2)
            for part in projections.chunk(3, dim=2)
        )
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=self.cfg["causal"])
        return F.linear(heads.transpose(1, 2).flatten(2), self.weight, self.bias)

    def LayerNorm(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.cfg["eps"])

    def GELU(self, x):
        return F.gelu(x, approximate="tanh" if self.cfg["approximate"] else "none")

    def Embed(self, x):
        y = F.embedding(x.long(), self.weight)
        return y if self.bias is None else y + self.bias

    def Bias(self, x):
        return x + self.bias

    def Power(self, x):
        return x * self.cfg["scale"] + self.cfg["shift"]

    def Permute(self, x):
        return x.permute(self.cfg["order"])

    def Reduction(self, x):
        return x.mean(self.cfg["axis"])

    def ReLU(self, x):
        if slope := self.cfg["negative_slope"]:
            return F.leaky_relu(x, slope, self.in_place)
        return F.relu(x, self.in_place)

    def PReLU(self, x):
        return F.prelu(x, self.weight)

    def Sigmoid(self, x):
        return torch.sigmoid(x)

    def Dropout(self, x):
        return F.dropout(x, self.cfg["dropout_ratio"], self.training)

    def Concat(self, *xs):
        return torch.cat(xs, 1 if self.cfg["axis"] is None else self.cfg["axis"])

    def Eltwise(self, *xs):
        return sum(xs[1:], xs[0]) if self.cfg["operation"] == "SUM" else math.prod(xs)

    def Flatten(self, x):
        return x.flatten(self.cfg["axis"], self.cfg["end_axis"])

    def Softmax(self, x):
        return F.softmax(x, self.cfg["axis"])

    def SoftmaxWithLoss(self, x, label):
        if self.cfg["axis"] == x.ndim - 1:
            return F.cross_entropy(x.flatten(0, -2), label.long().flatten())
        return F.cross_entropy(x, label.long().reshape(len(x), *x.shape[2:]))

    def EuclideanLoss(self, x, target):
        return F.mse_loss(x, target, reduction="sum") / (2 * len(x))


class Model(torch.nn.Module):
    def __init__(self, directory, job):
        super().__init__()
        graph = json.loads((directory / f"{job}.json").read_text())
        with np.load(directory / "weights.npz") as weights:
            self.layers = torch.nn.ModuleList(Layer(entry, weights) for entry in graph["layers"])
        self.inputs = graph["inputs"]
        self.last_consumer = {b: layer for layer in self.layers for b in layer.bottoms}
        self.train(job == "train")

    def forward(self, *arrays):
        blobs = dict(zip(self.inputs, arrays, strict=True))
        for layer in self.layers:
            blobs[layer.top] = y = layer(*[blobs[name] for name in layer.bottoms])
            for name in layer.bottoms:  # Free each blob when a hand-written model would.
                if self.last_consumer[name] is layer:
                    blobs.pop(name, None)
        return y


def fold_batch_norms(model):
    """Fold each BatchNorm into the preceding convolution, for inference."""
    layers = []
    for layer in model.layers:
        conv = layers[-1] if layers else None
        if (
            layer.layer_type == "BatchNorm"
            and conv
            and conv.layer_type == "Convolution"
            and layer.in_place
        ):
            conv.weight, conv.bias = torch.nn.utils.fusion.fuse_conv_bn_weights(
                conv.weight,
                conv.bias,
                layer.mean,
                layer.variance,
                layer.cfg["eps"],
                layer.weight,
                layer.bias,
            )
            conv.top = layer.top
        else:
            layers.append(layer)
    model.layers = torch.nn.ModuleList(layers)
    return model


def create_call(directory, job, variant):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    layout = torch.contiguous_format if variant == "first" else torch.channels_last
    model = Model(directory, job) if job == "train" else fold_batch_norms(Model(directory, job))
    model = model.to(device, memory_format=layout)
    compiled_model = torch.compile(model) if variant == "compile" else model
    sgd = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, fused=True)

    def convert_batch(batch):
        inputs = (torch.from_numpy(batch[name]).to(device) for name in model.inputs)
        return [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in inputs]

    def run_training_step(batch):
        sgd.zero_grad()
        loss = compiled_model(*convert_batch(batch))
        loss.backward()
        sgd.step()
        return loss.item()

    @torch.inference_mode()
    def run_inference(batch):
        return compiled_model(*convert_batch(batch)).cpu().numpy()

    return run_training_step if job == "train" else run_inference
