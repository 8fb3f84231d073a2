"""Gives the random operators of two models the same draws."""

import zlib

import onnx

from ort_ops.storage import protos

_FLOAT_SEEDED = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def is_random(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2
    return node.domain in ("", "ai.onnx") and (node.op_type in _FLOAT_SEEDED or may_train)


def give_seeds(model: onnx.ModelProto) -> list[int]:
    """Seeds each random node by its name, which a rewrite keeps, and returns the seeds in order of size.

    ONNX Runtime's own seed would not do: it adds the node's position in the graph.
    """
    seeds = []
    for node in protos.nodes(model):
        if is_random(node) and node.output:
            seed = zlib.crc32(repr(node.name or node.output[0]).encode()) % 2**24  # A float32 holds it.
            if not any(attribute.name == "seed" for attribute in node.attribute):
                value = float(seed) if node.op_type in _FLOAT_SEEDED else seed
                node.attribute.append(onnx.helper.make_attribute("seed", value))
            seeds.append(seed)
    return sorted(seeds)
