"""Operators on arrays: convolution, pooling and the matrix product.

Data is channels-last, (N, *spatial, C), and weights are in Caffe's layout. Layers call the entry
points `convolution`, `pooling` and `matmul`, which dispatch to XLA's own operators in `xla`, or to
an equivalent kernel that is tuned for the platform.
"""
