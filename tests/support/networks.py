"""Convolution networks with random weights, as ONNX models."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Network:
    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def node(self, op, *inputs, name=None, **attrs):
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attrs))
        return f"{name}_output"

    def constant(self, name, data):
        self.weights.append(numpy_helper.from_array(np.asarray(data), name))
        return name

    def weight(self, name, *shape):
        data = self.random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:]) or 1))
        return self.constant(name, data)

    def conv(self, name, x, channels, filters, size, stride=1, groups=1, space=2):
        weight = self.weight(f"{name}.weight", filters, channels // groups, *[size] * space)
        geometry = {"strides": [stride] * space, "pads": [size // 2] * 2 * space, "group": groups}
        return self.node("Conv", x, weight, self.weight(f"{name}.bias", filters), name=name, **geometry)

    def normalised(self, name, x, channels, filters, *geometry):
        moments = [self.weight(f"{name}.{part}", filters) for part in ("scale", "shift", "mean")]
        variance = self.constant(f"{name}.variance", np.full(filters, 4, np.float32))
        x = self.conv(name, x, channels, filters, *geometry)
        return self.node("BatchNormalization", x, *moments, variance, name=f"{name}.norm")

    def model(self, shape, *outputs):
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "network", [image], results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet50(width=64, shape=("batch", 3, 224, 224)):
    net, channels = Network(), width
    x = net.node("Relu", net.normalised("stem", "image", 3, width, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate([3, 4, 6, 3]):
        for block in range(count):
            name, narrow, stride = f"stage{stage}.{block}", width << stage, 2 if stage and not block else 1
            y = net.node("Relu", net.normalised(f"{name}.reduce", x, channels, narrow, 1))
            y = net.node("Relu", net.normalised(f"{name}.conv", y, narrow, narrow, 3, stride))
            y = net.normalised(f"{name}.expand", y, narrow, 4 * narrow, 1)
            x = x if block else net.normalised(f"{name}.shortcut", x, channels, 4 * narrow, 1, stride)
            x, channels = net.node("Relu", net.node("Add", x, y)), 4 * narrow
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    head = net.weight("head.weight", 1000, channels), net.weight("head.bias", 1000)
    return net.model(shape, net.node("Gemm", x, *head, name="head", transB=1))
