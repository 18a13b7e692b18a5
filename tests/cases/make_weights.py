"""Write the cases' weights. Run it from this directory with real Caffe's Python."""

from pathlib import Path

import caffe

for trained in Path().glob("*/trained.prototxt"):
    caffe.Net(str(trained), caffe.TEST).save(str(trained.with_name("net.caffemodel")))

net = caffe.Net("batchnorm-factor/net.prototxt", caffe.TEST)
for index, values in enumerate(([10, 20], [40, 160], [10])):
    net.params["norm"][index].data[...] = values
net.save("batchnorm-factor/net.caffemodel")

corrupt_directory = Path("bad-weights-file")
caffe.Net(str(corrupt_directory / "net.prototxt"), caffe.TEST).save(
    str(corrupt_directory / "net.caffemodel")
)
(corrupt_directory / "cut.caffemodel").write_bytes(
    (corrupt_directory / "net.caffemodel").read_bytes()[:-9]
)
(corrupt_directory / "empty.caffemodel").write_bytes(b"")
(corrupt_directory / "pointer.caffemodel").write_text(
    f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4321\n"
)
