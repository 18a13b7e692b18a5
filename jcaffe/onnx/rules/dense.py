"""AutoCrop and Tiling, which map a dense net's scores back to the image resolution."""

from jcaffe.layers.forks import auto_crop, tiling
from jcaffe.onnx.graph import Graph, Value, Weights
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.shapes import export_crop

rule(auto_crop.auto_crop)(export_crop)


@rule(tiling.tiling)
def export_tiling(g: Graph, cfg: tiling.TilingParameter, params: Weights, x: Value) -> Value:
    return g.op("DepthToSpace", x, blocksize=cfg.tile_dim, mode="CRD")
