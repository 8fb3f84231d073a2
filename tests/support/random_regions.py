"""Seeded random models made of fusible operators, and the comparison of their outputs with stock ONNX Runtime's."""

import dataclasses
import itertools
import math

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

F16, F32, F64, I32, I64, U8, BOOL = map(np.dtype, ["float16", "float32", "float64", "int32", "int64", "uint8", "bool"])
# Magnitudes stay below this, so that one tolerance suits every output.
LIMIT = 16
MAX_ELEMENTS = 4096


def random_region(seed):
    """A model that stock ONNX Runtime runs on the CPU, and feeds for it."""
    for attempt in itertools.count():
        model, feeds = _Builder(np.random.default_rng([seed, attempt])).build()
        try:
            run_stock(model, feeds)
        except Exception:  # Stock lacks kernels for some types, and refuses some empty tensors.
            if attempt == 50:
                raise
        else:
            return model, feeds


def run_stock(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def assert_agree(model, actual, expected):
    """Outputs of movement, casts and integer work must be equal. Others may differ by the rounding of a few steps."""
    tolerance = 4e-2 if model.doc_string == "float16" else 5e-5
    for output, got, wanted in zip(model.graph.output, actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), output.name
        if output.doc_string == "exact":
            np.testing.assert_array_equal(got, wanted, err_msg=output.name)
        else:
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, err_msg=output.name)


@dataclasses.dataclass(frozen=True)
class _Value:
    name: str
    dtype: np.dtype
    shape: tuple
    bound: float = 2
    # Every implementation gives the same bits, so a step that jumps (Floor, Less) may follow.
    exact: bool = True


class _Builder:
    def __init__(self, rng):
        self.rng = rng
        self.opset = self.pick([11, 13, 17, 18, 20])
        self.nodes, self.inputs, self.constants, self.feeds, self.values = [], [], [], {}, []
        self.names = (f"v{number}" for number in itertools.count())
        self.has_halves = False

    def build(self):
        extents = [1, 2, 3, 4, 5, 8, 16, 33] + [0] * (self.rng.random() < 0.25)
        shape = [self.pick(extents) for _ in range(self.pick([0, 1, 2, 2, 3, 3, 3, 4, 4]))]
        while math.prod(shape) > MAX_ELEMENTS // 2:
            shape[int(np.argmax(shape))] //= 2
        self.values.append(self.input(self.pick([F32, F32, F32, F16, F16, F64, I32, I64, U8, BOOL]), shape))
        rules = [rule for name, rule in vars(_Builder).items() if name.startswith("add_")]
        rules += [_Builder.add_binary] * 3 + [_Builder.add_activation, _Builder.add_transpose, _Builder.add_reduction]
        wanted = self.rng.integers(3, 14)
        while len(self.values) < wanted:
            x = self.values[-1] if self.rng.random() < 0.7 else self.pick(self.values)
            made = self.pick(rules)(self, x)
            if made is not None and math.prod(made.shape) <= MAX_ELEMENTS and len(made.shape) <= 5:
                self.values.append(made)

        read = {name for node in self.nodes for name in node.input}
        results = [value for value in self.values[1:] if value.name not in read or self.rng.random() < 0.1]
        results = results or self.values[-1:]
        masks = [value for value in self.values if value.exact and value.shape]
        if masks and self.rng.random() < 0.2:
            results.append(self.coordinates(self.pick(masks)))
        outputs = [
            helper.make_tensor_value_info(v.name, _code(v.dtype), [None] * len(v.shape), "exact" if v.exact else "")
            for v in results
        ]
        graph = helper.make_graph(self.nodes, "region", self.inputs, outputs, self.constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", self.opset)])
        model.doc_string = "float16" if self.has_halves else ""
        if any(node.domain for node in self.nodes):
            model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model, self.feeds

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, dtype, shape):
        quarters = self.rng.integers(0 if dtype in (U8, BOOL) else -8, 9, shape)
        return np.asarray(quarters / 4 if dtype.kind == "f" else quarters // 4).astype(dtype)

    def input(self, dtype, shape, array=None):
        name = next(self.names)
        declared = [size if self.rng.random() < 0.5 else f"n{size}" for size in shape]
        self.inputs.append(helper.make_tensor_value_info(name, _code(dtype), declared))
        self.feeds[name] = self.array(dtype, shape) if array is None else np.asarray(array, dtype)
        self.has_halves |= dtype == F16
        return _Value(name, dtype, tuple(shape))

    def constant(self, data, dtype=I64):
        self.constants.append(numpy_helper.from_array(np.asarray(data, dtype), name := next(self.names)))
        return name

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [next(self.names) for _ in range(outputs)]
        inputs = [each.name if isinstance(each, _Value) else each for each in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, names, f"{op_type}_{names[0]}", **attributes))
        return names[0] if outputs == 1 else names

    def like(self, x, name, **changes):
        return dataclasses.replace(x, name=name, **changes)

    def listed(self, op_type, x, name, numbers, since=13, **attributes):
        """A node with an integer list that was an attribute before opset `since`."""
        if self.opset < since:
            return self.node(op_type, x, **{name: numbers}, **attributes)
        return self.node(op_type, x, self.constant(numbers), **attributes)

    def sizes(self, numbers):
        """A vector of integers: a constant, a feed, or shape arithmetic as exporters write it."""
        if not len(numbers) or self.rng.random() < 0.3:
            return self.constant(numbers)
        if self.rng.random() < 0.1:
            name = next(self.names)
            self.inputs.append(helper.make_tensor_value_info(name, _code(I64), [len(numbers)]))
            self.feeds[name] = np.array(numbers, I64)
            return name
        return self.node("Concat", *map(self.size, numbers), axis=0)

    def size(self, number):
        axes = [(value, axis, size) for value in self.values for axis, size in enumerate(value.shape)]
        axes = [each for each in axes if each[2] == number] or axes
        if not axes or abs(number) > MAX_ELEMENTS or self.rng.random() < 0.2:
            return self.constant([number])
        value, axis, size = self.pick(axes)
        read = self.node("Gather", self.node("Shape", value), self.constant([axis]))
        if size == number:
            return read
        if size and number % size == 0:
            return self.node("Mul", read, self.constant([number // size]))
        if number and size % number == 0 and size:
            return self.node("Div", read, self.constant([size // number]))
        return self.node("Sub", read, self.constant([size - number]))

    def partner(self, x, dtype=None):
        """A value that broadcasts with `x`."""
        dtype = dtype or x.dtype
        fitting = [v for v in self.values if v.dtype == dtype and _broadcast(v.shape, x.shape) is not None]
        if fitting and self.rng.random() < 0.4:
            return self.pick(fitting)
        shape = [self.pick([size, size, 1]) if size != 1 else self.pick([1, 1, 3]) for size in x.shape]
        shape = shape[self.pick([0, 0, self.rng.integers(len(shape) + 1)]) :]
        if self.rng.random() < 0.3:
            return _Value(self.constant(self.array(dtype, shape), dtype), dtype, tuple(shape))
        return self.input(dtype, shape)

    def axis(self, x):
        return int(self.rng.integers(-len(x.shape), len(x.shape)))

    def positive(self, x):
        return self.node("Add", self.node("Abs", x), self.constant(1, x.dtype))

    def coordinates(self, x):
        found = self.node("NonZero", self.node("Cast", x, to=_code(BOOL)))
        return _Value(self.node("Transpose", found) if self.rng.random() < 0.5 else found, I64, (0, 0))

    def add_activation(self, x):
        if x.dtype.kind != "f":
            return None
        choices = ["Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Softplus", "Softsign", "LeakyRelu", "Elu", "Selu"]
        choices += ["HardSigmoid", "Sqrt", "Log", "Reciprocal", "Exp", "Pow", "contrib"]
        choices += ["HardSwish"] * (self.opset >= 14) + ["Mish"] * (self.opset >= 18) + ["Gelu"] * (self.opset >= 20)
        op_type = self.pick(choices)
        if op_type == "contrib":
            name = self.node(self.pick(["Gelu", "FastGelu", "QuickGelu"]), x, domain="com.microsoft")
        elif op_type == "Pow":
            name = self.node("Pow", self.node("Sigmoid", x), self.constant(self.pick([2, 3, 1.5]), x.dtype))
        elif op_type == "Exp":
            name = self.node("Exp", self.node("Neg", self.node("Abs", x)))
        else:
            name = self.node(op_type, self.positive(x) if op_type in ("Sqrt", "Log", "Reciprocal") else x)
        return self.like(x, name, exact=False, bound=max(x.bound, 2))

    def add_unary(self, x):
        if x.dtype == BOOL:
            return self.like(x, self.node("Not", x))
        if x.dtype == U8:
            return self.like(x, self.node("Identity", x))
        choices = ["Neg", "Abs", "Clip"] + ["Sign"] * x.exact
        choices += ["Relu"] + ["Floor", "Ceil", "Round"] * x.exact if x.dtype.kind == "f" else []
        op_type = self.pick(choices)
        bounds = [self.constant(-1, x.dtype), self.constant(1, x.dtype)][: self.pick([1, 2])]
        return self.like(x, self.node(op_type, x, *(bounds if op_type == "Clip" else [])))

    def add_binary(self, x):
        y = self.partner(x)
        shape, exact = _broadcast(x.shape, y.shape), x.exact and y.exact
        operands = [x, y][:: self.pick([1, -1])]
        if x.dtype == BOOL:
            return self.like(x, self.node(self.pick(["And", "Or", "Xor"]), *operands), shape=shape)
        op_type = self.pick(["Add", "Add", "Sub", "Mul", "Div", "Min", "Max"] + ["Mod"] * (x.dtype.kind == "i"))
        bound = x.bound * y.bound if op_type == "Mul" else x.bound + y.bound
        if bound > LIMIT or x.dtype == U8:
            return None
        if op_type in ("Div", "Mod"):
            operands[1] = self.positive(operands[1])
        exact = exact and (x.dtype.kind == "i" or op_type in ("Min", "Max"))
        return _Value(self.node(op_type, *operands), x.dtype, shape, bound, exact)

    def add_comparison(self, x):
        y = self.partner(x)
        if not (x.exact and y.exact) or x.dtype in (BOOL, U8):
            return None
        choices = ["Equal", "Less", "Greater"] + ["LessOrEqual", "GreaterOrEqual"] * (self.opset >= 13)
        return _Value(self.node(self.pick(choices), x, y), BOOL, _broadcast(x.shape, y.shape))

    def add_where(self, x):
        mask, y = self.partner(x, BOOL), self.partner(x)
        shape = _broadcast(x.shape, y.shape, mask.shape)
        if shape is None or x.dtype == BOOL:
            return None
        return _Value(self.node("Where", mask, x, y), x.dtype, shape, max(x.bound, y.bound), x.exact and y.exact)

    def add_cast(self, x):
        dtype = self.pick([F32, F32, F16, F64] + [I32, I64, BOOL] * x.exact)
        self.has_halves |= dtype == F16
        return self.like(x, self.node("Cast", x, to=_code(dtype)), dtype=dtype)

    def add_transpose(self, x):
        perm = self.rng.permutation(len(x.shape)).tolist()
        if perm:
            return self.like(x, self.node("Transpose", x, perm=perm), shape=tuple(x.shape[axis] for axis in perm))

    def add_reshape(self, x):
        if not x.shape:
            return self.like(x, self.node("Reshape", x, self.constant([1])), shape=(1,))
        shape, axis = list(x.shape), self.axis(x) % len(x.shape)
        factors = [n for n in range(2, shape[axis]) if shape[axis] % n == 0]
        if factors and self.rng.random() < 0.6:
            shape[axis : axis + 1] = [factor := self.pick(factors), shape[axis] // factor]
        else:
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        target = [0 if index < axis and self.rng.random() < 0.3 else size for index, size in enumerate(shape)]
        if 0 in shape:
            if self.opset < 14:
                return None
            return self.like(x, self.node("Reshape", x, self.sizes(shape), allowzero=1), shape=tuple(shape))
        if self.rng.random() < 0.5:
            target[self.rng.integers(len(target))] = -1
        return self.like(x, self.node("Reshape", x, self.sizes(target)), shape=tuple(shape))

    def add_unit_axis(self, x):
        axis = int(self.rng.integers(len(x.shape) + 1))
        if x.shape[axis : axis + 1] == (1,):
            return self.like(x, self.listed("Squeeze", x, "axes", [axis]), shape=x.shape[:axis] + x.shape[axis + 1 :])
        if self.rng.random() < 0.25:
            shape = (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
            return self.like(x, self.node("Flatten", x, axis=axis), shape=shape)
        return self.like(x, self.listed("Unsqueeze", x, "axes", [axis]), shape=(*x.shape[:axis], 1, *x.shape[axis:]))

    def add_expand(self, x):
        target = [2] * self.pick([0, 1]) + [self.pick([1, 3 if size == 1 else size]) for size in x.shape]
        return self.like(x, self.node("Expand", x, self.sizes(target)), shape=_broadcast(x.shape, target))

    def add_tile(self, x):
        repeats = [self.pick([1, 1, 2, 3]) for _ in x.shape]
        if repeats:
            shape = tuple(size * count for size, count in zip(x.shape, repeats, strict=True))
            return self.like(x, self.node("Tile", x, self.sizes(repeats)), shape=shape)

    def add_slice(self, x):
        if not x.shape:
            return None
        axis, step = self.axis(x), self.pick([1, 1, 1, 2, 3, -1, -2])
        size = x.shape[axis]
        start, end = self.pick([0, 1, size // 2, -size // 2]), self.pick([2**63 - 1, size, size + 2, -1, size // 2 + 1])
        if step < 0:
            start, end = self.pick([-1, size // 2, size + 1]), self.pick([-(2**63), 0, -size - 1])
        name = self.node("Slice", x, self.sizes([start]), self.sizes([end]), *map(self.constant, ([axis], [step])))
        return self.like(x, name, shape=_resized(x, axis, len(range(size)[start:end:step])))

    def add_split(self, x):
        if not x.shape or x.shape[axis := self.axis(x)] < 2:
            return None
        cuts = sorted(self.rng.integers(0, x.shape[axis] + 1, self.pick([1, 2])).tolist())
        sections = np.diff([0, *cuts, x.shape[axis]]).tolist()
        if self.opset >= 18 and self.rng.random() < 0.4:
            sections = [(x.shape[axis] + 1) // 2, x.shape[axis] // 2]
            names = self.node("Split", x, outputs=2, axis=axis, num_outputs=2)
        else:
            names = self.listed("Split", x, "split", sections, outputs=len(sections), axis=axis)
        parts = [self.like(x, n, shape=_resized(x, axis, size)) for n, size in zip(names, sections, strict=True)]
        self.values += parts[self.pick([1, 1, 2]) :]
        return parts[0]

    def add_concat(self, x):
        if not x.shape:
            return None
        axis = self.axis(x)
        fitting = [v for v in self.values if v.dtype == x.dtype and len(v.shape) == len(x.shape)]
        fitting = [v for v in fitting if _resized(v, axis, 0) == _resized(x, axis, 0)]
        fitting.append(self.input(x.dtype, _resized(x, axis, self.pick([0, 1, 4]))))
        parts = [x, *(self.pick(fitting) for _ in range(self.pick([1, 1, 2])))][:: self.pick([1, -1])]
        shape = _resized(x, axis, sum(part.shape[axis] for part in parts))
        name = self.node("Concat", *parts, axis=axis)
        return _Value(name, x.dtype, shape, max(part.bound for part in parts), all(part.exact for part in parts))

    def add_pad(self, x):
        if not x.shape or 0 in x.shape or x.dtype == BOOL:
            return None
        mode = self.pick(["constant", "constant", "edge", "reflect"])
        before, after = ([self.pick([0, 0, min(2, size - 1)]) for size in x.shape] for _ in range(2))
        name = self.node("Pad", x, self.sizes(before + after), self.constant(1, x.dtype), mode=mode)
        return self.like(x, name, shape=tuple(map(sum, zip(x.shape, before, after, strict=True))))

    def add_trilu(self, x):
        if len(x.shape) >= 2 and self.opset >= 14:
            return self.like(x, self.node("Trilu", x, self.constant(self.pick([-1, 0, 2])), upper=self.pick([0, 1])))

    def add_gather(self, x):
        if not x.shape or 0 in x.shape:
            return None
        axis, op_type = self.axis(x) % len(x.shape), self.pick(["Gather", "Gather", "GatherElements", "GatherND"])
        if op_type == "GatherND":
            rows = np.stack([self.rng.integers(-size, size, 3) for size in x.shape[: axis + 1]], -1)
            name = self.node(op_type, x, self.input(I64, rows.shape, rows))
            return self.like(x, name, shape=(3, *x.shape[axis + 1 :]))
        shape = self.pick([(), (3,), (2, 2), (0,)]) if op_type == "Gather" else _resized(x, axis, self.pick([1, 4]))
        indices = self.input(self.pick([I32, I64]), shape, self.rng.integers(-x.shape[axis], x.shape[axis], shape))
        result = (*x.shape[:axis], *shape, *x.shape[axis + 1 :]) if op_type == "Gather" else shape
        return self.like(x, self.node(op_type, x, indices, axis=axis), shape=result)

    def add_one_hot(self, x):
        if x.dtype == I64 and x.shape:
            dtype, depth = self.pick([F32, I64]), self.pick([1, 3, 4])
            name = self.node("OneHot", x, self.constant(depth), self.constant([0, 1], dtype))
            return _Value(name, dtype, (*x.shape, depth))

    def add_source(self, x):
        if not x.shape or x.shape[-1] > LIMIT or self.rng.random() < 0.5:
            fill = numpy_helper.from_array(np.ones(1, x.dtype))
            return _Value(self.node("ConstantOfShape", self.node("Shape", x), value=fill), x.dtype, x.shape)
        limit = self.node("Gather", self.node("Shape", x), self.constant(-1))
        return _Value(self.node("Range", self.constant(0), limit, self.constant(1)), I64, x.shape[-1:], LIMIT)

    def add_reduction(self, x):
        if x.dtype.kind != "f" or not x.shape or 0 in x.shape:
            return None
        choices = ["Softmax", "LogSoftmax", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"]
        op_type = self.pick(choices + ["LayerNormalization"] * 2 * (self.opset >= 17))
        if op_type.endswith("Softmax"):
            return self.like(x, self.node(op_type, x, axis=-1), exact=False, bound=x.bound + 4)
        if op_type == "LayerNormalization":
            scale, bias = (self.constant(self.array(x.dtype, x.shape[-1:]), x.dtype) for _ in range(2))
            # The large epsilon keeps a nearly constant row from magnifying its rounding.
            return self.like(x, self.node(op_type, x, scale, bias, epsilon=0.5), exact=False, bound=8)
        bound, keep = x.bound * x.shape[-1] if op_type == "ReduceSum" else x.bound, self.pick([1, 1, 0])
        if bound <= LIMIT:
            name = self.listed(op_type, x, "axes", [-1], 13 if op_type == "ReduceSum" else 18, keepdims=keep)
            return self.like(x, name, shape=x.shape[:-1] + (1,) * keep, exact=False, bound=bound)

    def add_along_an_axis(self, x):
        if x.dtype not in (F32, F64, I32, I64) or not x.shape or 0 in x.shape:
            return None
        axis, flags = int(self.rng.integers(len(x.shape))), self.rng.integers(2, size=2).tolist()
        if self.rng.random() < 0.4 and x.exact and x.shape[axis] <= LIMIT:
            name = self.node(self.pick(["ArgMax", "ArgMin"]), x, axis=axis)
            return _Value(name, I64, _resized(x, axis, 1), LIMIT)
        if (bound := x.bound * x.shape[axis]) > LIMIT:
            return None
        changes = {"bound": bound, "exact": x.exact and x.dtype.kind == "i"}
        if self.rng.random() < 0.3:
            return self.like(x, self.listed("ReduceSum", x, "axes", [axis]), shape=_resized(x, axis, 1), **changes)
        return self.like(
            x, self.node("CumSum", x, self.constant(axis), exclusive=flags[0], reverse=flags[1]), **changes
        )

    def add_stock_node(self, x):
        """A node that no region can hold, so that a model has several regions."""
        if x.dtype == F32 and len(x.shape) > 1 and 0 not in x.shape:
            return self.like(x, self.node("Atan", x), exact=False)


def _code(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def _resized(x, axis, size):
    axis %= len(x.shape)
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _broadcast(*shapes):
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        return None
