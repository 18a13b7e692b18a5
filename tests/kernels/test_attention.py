"""The selection of cuDNN's attention. Its kernels are lowered, but cannot run without a GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from jcaffe.kernels import dispatch
from jcaffe.kernels.cuda import attention as cuda
from tests.support.compare import assert_close
from tests.support.layer_passes import build_layer_net
from tests.support.one_layer import sample_normal

TEXT = 'type: "MultiHeadAttention" multi_head_attention_param { num_heads: 2 causal: true }'


def build_loss(*shapes, **options):
    """The loss as a function of the parameters and inputs, and values for both."""
    net = build_layer_net(TEXT, *shapes, **options)
    inputs = {f"x{i}": sample_normal(*shape) for i, shape in enumerate(shapes)}

    def compute_loss(params, inputs):
        return jnp.square(net.apply(params, {}, inputs)[0]["y0"].astype(jnp.float32)).sum()

    return compute_loss, net.init(jax.random.key(0))[0], inputs


def mock_gpu(monkeypatch, compute_capability=8.0):
    monkeypatch.setattr(dispatch, "_get_platform", lambda device: "cuda")
    monkeypatch.setattr(cuda, "get_compute_capability", lambda: compute_capability)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)


@pytest.mark.parametrize(
    ("shapes", "dtype", "compute_capability", "platform", "is_fused"),
    [
        ([(2, 4, 16)], "bfloat16", 8.0, "cuda", True),
        ([(2, 4, 16)], "bfloat16", 8.0, "cpu", False),
        ([(2, 4, 16)], "bfloat16", 7.5, "cuda", False),
        ([(2, 4, 16)], "float32", 8.0, "cuda", False),
        ([(2, 4, 12)], "bfloat16", 8.0, "cuda", False),
        ([(2, 5, 16)], "bfloat16", 8.0, "cuda", False),
        ([(2, 4, 16), (2, 4)], "bfloat16", 8.0, "cuda", False),
    ],
)
def test_cudnn_is_lowered_only_where_supported(
    shapes, dtype, compute_capability, platform, is_fused, monkeypatch
):
    compute_loss, *arguments = build_loss(*shapes, compute_dtype=dtype)
    mock_gpu(monkeypatch, compute_capability)
    traced = jax.jit(jax.grad(compute_loss)).trace(*arguments)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("__cudnn$fmhaSoftmax(" in text) == ("__cudnn$fmhaSoftmaxBackward" in text) == is_fused


def test_fused_path_matches_default_with_jax_reference_in_place_of_cudnn(monkeypatch):
    def compute_derivatives():
        compute_loss, params, inputs = build_loss((2, 4, 16))
        function = jax.value_and_grad(functools.partial(compute_loss, inputs=inputs))
        return jax.jit(lambda params: (function(params), jax.jvp(function, (params,), (params,))))(
            params
        )

    def call_reference(*arrays, implementation, **options):
        implementations.append(implementation)
        return reference(*arrays, **options)

    expected, reference, implementations = compute_derivatives(), jax.nn.dot_product_attention, []
    monkeypatch.setattr(cuda, "supports_arguments", lambda *arrays: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", call_reference)
    with dispatch.force_platform("cuda"):
        assert_close(compute_derivatives(), expected)
    assert set(implementations) == {"cudnn"}
