"""A rewrite never lets a captured CUDA graph freeze a feed, where stock would see it change or refuse the model."""

import functools

import onnx_ir as ir
import onnxruntime
import pytest

import ort_ops
from ort_ops import shapes
from tests.support import emulated
from tests.support.fusing import fused, read_on_host, stock_nodes
from tests.support.models import ours, parse, quiet_options

HEAD = """g (float[b,s] x, int64[1] past, int32 depth) => (float[?,?] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {99}, float[2] marks = {0,1}>"""
# Each has a Memcpy node in stock, and would lose it to a careless rewrite.
BODIES = {
    "a sum of a size and a feed, beside nothing but a feed": (
        "s = Shape<start=1>(x)  total = Add(s, past)  f = Cast<to=1>(total)  a = Abs(x)  y = Mul(a, f)"
    ),
    "a bound that is a feed, beside a size as data": (
        "cut = Slice(x, past, end, one)  n = Size(x)  f = Cast<to=1>(n)  h = Hardmax(cut)  a = Abs(h)  y = Mul(a, f)"
    ),
    "a sum of a size and a feed, as data": (
        "s = Shape<start=1>(x)  total = Add(s, past)  f = Cast<to=1>(total)  h = Hardmax(x)  a = Abs(h)  y = Mul(a, f)"
    ),
    "a size that a feed chose, as data": (
        "cut = Slice(x, past, end, one)  n = Size(cut)  f = Cast<to=1>(n)  h = Hardmax(x)  a = Abs(h)  y = Mul(a, f)"
    ),
    "an idle node in front of a bound": (
        "same = Reshape(past, one)  cut = Slice(x, same, end, one)  a = Abs(cut)  y = Neg(a)"
    ),
    "an idle node in front of a sum with a size": (
        """same = Reshape(past, one)  s = Shape<start=1>(x)  start = Sub(s, same)
        cut = Slice(x, start, end, one)  a = Abs(cut)  y = Neg(a)"""
    ),
    "a size that the device computes": (
        """s = Shape<start=1>(x)  ones = Max(s, one)  count = Div(ones, ones)  again = Reshape(s, count)
        start = Sub(again, past)  cut = Slice(x, start, end, one)  a = Abs(cut)  y = Neg(a)"""
    ),
    "repeats for a Tile that stock runs on the CPU": (
        """b = Shape<end=1>(x)  repeats = Concat<axis=0>(b, past)  mask = Cast<to=9>(x)  tiled = Tile(mask, repeats)
        y = Cast<to=1>(tiled)"""
    ),
    "a depth for a OneHot that stock runs on the CPU": (
        "top = ReduceMax<keepdims=0>(x, one)  i = Cast<to=7>(top)  hot = OneHot(i, depth, marks)  y = Neg(hot)"
    ),
}


def model_of(name):
    return parse(f"{HEAD} {{ {BODIES[name]} }}")


def reads_feed_on_host(proto):
    return shapes.infer(ir.from_proto(proto)).host_reads_feed


@pytest.mark.parametrize("name", BODIES)
def test_the_host_reads_no_feed_that_it_did_not_read_before(name):
    model = model_of(name)
    result = ort_ops.rewrite(model).model
    assert reads_feed_on_host(ort_ops.restore(result)) == reads_feed_on_host(model)
    assert {"Tile", "OneHot"} & set(stock_nodes(model)) <= set(stock_nodes(result))


@pytest.mark.parametrize("name", [name for name in BODIES if name.endswith("as data")])
def test_what_a_feed_decides_reaches_a_region_through_a_copy(name):
    result, _ = fused(model_of(name))
    assert "f" not in read_on_host(result)
    assert "Fused" in ours(result)


@pytest.mark.parametrize("name", [name for name in BODIES if name.endswith("on the CPU")])
def test_a_session_that_captures_leaves_a_fed_size_to_stock_whatever_it_selects(name):
    def taken(capture):
        with emulated.providers_of("emulator") as providers:
            given = [{"enable_cuda_graph": capture}]
            content = model_of(name).SerializeToString()
            return ort_ops.InferenceSession(content, quiet_options(), providers, given, select="all").report.taken

    assert taken("0")
    assert not taken("1")


def captured(model, make, options):
    """The session, or None if ORT refuses to capture the model."""
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": 1})]
    try:
        return make(model.SerializeToString(), options, providers, enable_fallback=0)
    except Exception as error:  # ORT's errors share no base class.
        assert "graph capture" in str(error)
        return None


@pytest.mark.gpu
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("way", ["profitable", "all", "file"])
def test_capture_is_refused_as_in_stock(name, way):
    model, options = model_of(name), quiet_options()
    if way == "file":
        ort_ops.register(options)
        session = captured(ort_ops.rewrite(model).model, onnxruntime.InferenceSession, options)
    else:
        session = captured(model, functools.partial(ort_ops.InferenceSession, select=way), options)
    assert captured(model, onnxruntime.InferenceSession, quiet_options()) is None
    assert session is None
