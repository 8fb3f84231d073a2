"""Random convolutional networks of free sizes, in float32."""

import numpy as np
import onnx

from tests.support import models


class _Network:
    """Each method adds nodes behind an image `x` of `channels`, and returns their result with its channels."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.axes = self.pick(1, 2, 2, 2, 3)
        self.lines, self.weights = [], {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def each_axis(self, *choices):
        return [self.pick(*choices) for _ in range(self.axes)]

    def constant(self, array):
        self.weights[name := f"k{len(self.weights)}"] = np.asarray(array)
        return name

    def noise(self, *shape, low=-1.0, scale=1.0):
        return self.constant((self.rng.uniform(low, 1, shape) * scale).astype(np.float32))

    def node(self, op_type, *inputs, **attributes):
        listed = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())
        self.lines.append(f"v{len(self.lines)} = {op_type}<{listed}>({', '.join(inputs)})".replace("<>", ""))
        return f"v{len(self.lines) - 1}"

    def convolution(self, x, channels, keeps=False):
        """Its pads leave a window for any image. One that `keeps` gives the shape that it gets."""
        group = self.pick(1, 1, 1, 1, 2, channels) if channels % 2 == 0 else 1
        filters = channels if keeps or group == channels else self.pick(4, 6, 8, 16, 40, 64, 128)
        kernel, dilations = self.each_axis(*self.pick([1], [3], [1, 2, 3, 5])), self.each_axis(1, 1, 1, 2)
        margins = [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]
        heads = [int(self.rng.integers(margin + 1)) for margin in margins]
        pads, strides = [*heads, *np.subtract(margins, heads).tolist()], self.each_axis(1, 1 if keeps else 2)
        weight = self.noise(filters, channels // group, *kernel, scale=(channels / group * np.prod(kernel)) ** -0.5)
        inputs = [x, weight, self.noise(filters)][: self.pick(2, 3)]
        return self.node("Conv", *inputs, group=group, dilations=dilations, pads=pads, strides=strides), filters

    def upwards(self, x, channels):
        kernel, filters = self.each_axis(*self.pick([2, 4], [2, 3, 4])), self.pick(4, 8, 24)
        pads = [self.pick(0, (taps - 1) // 2) for taps in kernel * 2]
        inputs = x, self.noise(channels, filters, *kernel, scale=channels**-0.5), self.noise(filters)
        return self.node("ConvTranspose", *inputs, pads=pads, strides=self.each_axis(1, 2)), filters

    def activation(self, x, channels):
        name = self.pick("Relu", "LeakyRelu", "Sigmoid", "HardSwish", "Tanh")
        return self.node("Mul", x, self.node(name, x)) if name == "Sigmoid" else self.node(name, x), channels

    def affine(self, x, channels):
        shape = self.pick((), (channels, *[1] * self.axes), (1, channels, *[1] * self.axes))
        return self.node(self.pick("Add", "Mul", "Sub"), *self.pick(list, reversed)([x, self.noise(*shape)])), channels

    def norm(self, x, channels):
        moments = [self.noise(channels) for _ in range(3)]
        return self.node("BatchNormalization", x, *moments, self.noise(channels, low=0.3)), channels

    def residual(self, x, channels):
        branch = self.pick(self.activation, self.norm)(*self.convolution(x, channels, keeps=True))[0]
        return self.node("Add", branch, self.pick(x, self.convolution(x, channels, keeps=True)[0])), channels

    def gate(self, x, channels):
        small = self.convolution(self.node("GlobalAveragePool", x), channels, keeps=True)[0]
        return self.node("Mul", x, self.node("Sigmoid", small)), channels

    def pool(self, x, channels):
        pads, strides = [1] * 2 * self.axes, self.each_axis(1, 2)
        op_type = self.pick("MaxPool", "AveragePool")
        return self.node(op_type, x, kernel_shape=[3] * self.axes, pads=pads, strides=strides), channels

    def join(self, x, channels):
        half = self.node("Slice", x, self.constant([channels // 2]), self.constant([channels]), self.constant([1]))
        joined = self.node("Concat", self.activation(half, 0)[0], x, axis=1)
        return joined, 2 * channels - channels // 2

    def pad(self, x, channels):
        pads = self.constant([0, 0, *self.each_axis(0, 1), 0, 0, *self.each_axis(0, 2)])
        return self.node("Pad", x, pads, mode=self.pick("constant", "edge")), channels

    def resize(self, x, channels):
        return self.node("Resize", x, '""', self.constant(np.float32([1, 1, *self.each_axis(1, 2)]))), channels

    def tokens(self, x, channels):
        rows = self.node("Transpose", self.node("Reshape", x, self.constant([0, 0, -1])), perm=[0, 2, 1])
        back = self.node("Transpose", self.node("Softmax", rows), perm=[0, 2, 1])
        return self.node("Reshape", back, self.node("Shape", x)), channels


def random_network(seed, length=8):
    """Its input is `x`, of `n` images whose sizes are the last of `d`, `h` and `w`."""
    network = _Network(seed)
    first = network.pick(1, 3, 3, 8, 16)
    names = "convolution " * 4 + "activation activation affine norm residual upwards gate pool join pad resize tokens"
    results = [network.convolution("x", first)]
    for _ in range(length):
        results.append(getattr(network, network.pick(*names.split()))(*results[-1]))
    free = ", ".join("?" * (network.axes + 2))
    outputs = ", ".join(f"float[{free}] {name}" for name, _ in dict.fromkeys([results[-1], network.pick(*results)]))
    sizes, lines = ", ".join("dhw"[3 - network.axes :]), "\n".join(network.lines)
    model = models.parse(f"g (float[n, {first}, {sizes}] x) => ({outputs}) {{ {lines} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in network.weights.items())
    return model
