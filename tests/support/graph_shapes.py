"""Graphs that grow in one direction each: `SHAPES[name](n)` has a few times `n` nodes or values."""

from tests.support import models

BIG = "float[n, 4096]"
CONSTANTS = ["int64[2] twice = {1, 2}", "float half = {0.5}", "int64[1] zero = {0}"]
SHAPES = {}


def shape(function):
    SHAPES[function.__name__] = function
    return function


def each(n, text):
    """`text` for each `#` below n. `@` is the number after it."""
    return [text.replace("#", str(i)).replace("@", str(i + 1)) for i in range(n)]


def listed(n, text):
    return ", ".join(each(n, text))


def model(nodes, outputs, inputs=f"{BIG} x", constants=(), functions=()):
    body, known = "\n".join(nodes), ", ".join([*CONSTANTS, *constants])
    text = f"g ({inputs}) => ({outputs}) <{known}> {{ {body} }}" + "\n".join(functions)
    return models.parse(text, imports=', "local" : 1')


def work(source, result):
    """Nodes that fuse, that each selection takes, and that a rule matches."""
    return f"s{result} = Sin({source}) c{result} = Cast<to = 11>(s{result}) {result} = Cast<to = 1>(c{result})"


@shape
def outputs(n):
    return model(each(n, work("x#", "y#")), listed(n, "float[?, ?] y#"), listed(n, f"{BIG} x#"))


@shape
def readers(n):
    nodes = each(n, "t# = Mul(r, k#) " + work("t#", "y#"))
    return model(["r = Relu(x)", *nodes], listed(n, "float[?, ?] y#"), constants=each(n, "float k# = {#}"))


@shape
def twins(n):
    nodes = each(n, "r# = Relu(x) t# = Tile(r#, twice) y# = Identity(t#)")
    return model([*nodes, f"y = Sum({listed(n, 'y#')})"], "float[?, ?] y")


@shape
def readers_of_a_view(n):
    nodes = each(n, "t# = Mul(x, k#) v# = Reshape(r, s) y# = Add(v#, t#)")
    constants = ["int64[3] s = {1, -1, 4096}", *each(n, "float k# = {#}")]
    return model(["r = Relu(x)", *nodes], listed(n, "float[?, ?, ?] y#"), constants=constants)


@shape
def joined_inputs(n):
    nodes = [*each(n, work("x#", "y#")), f"j = Concat<axis = 0>({listed(n, 'y#')})", work("j", "y")]
    return model(nodes, "float[?, ?] y", listed(n, "float[n#, 4096] x#"))


@shape
def summed_inputs(n):
    nodes = [*each(n, "y# = Abs(x#)"), f"j = Sum({listed(n, 'y#')})", work("j", "y")]
    return model(nodes, "float[?, ?] y", listed(n, "float[n#, 4096] x#"))


@shape
def sequence_of_inputs(n):
    nodes = [*each(n, work("x#", "y#")), f"s = SequenceConstruct({listed(n, 'y#')})"]
    return model([*nodes, "y = ConcatFromSequence<axis = 0>(s)"], "float[?, ?] y", listed(n, f"{BIG} x#"))


@shape
def growing_chain(n):
    nodes = [work("x", "v0"), *each(n, "a# = Add(v#, x#) v@ = Concat<axis = 0>(a#, x#)")]
    return model(nodes, f"float[?, ?] v{n}", f"{BIG} x, " + listed(n, "float[n#, 4096] x#"))


@shape
def split_and_joined(n):
    nodes = [f"{listed(n, 'p#')} = Split<axis = 1, num_outputs = {n}>(x)", *each(n, work("p#", "y#"))]
    return model([*nodes, f"y = Concat<axis = 1>({listed(n, 'y#')})"], "float[?, ?] y", f"float[n, {n * 512}] x")


@shape
def split_outputs(n):
    nodes = [work("x", "w"), f"{listed(n, 'y#')} = Split<axis = 0, num_outputs = {n}>(w)"]
    return model(nodes, listed(n, "float[?, ?] y#"))


@shape
def parts_of_a_sequence(n):
    nodes = ["parts = SplitToSequence<axis = 1>(x, ones)", *each(n, "p# = SequenceAt(parts, k#) y# = Sin(p#)")]
    constants = [f"int64[{n}] ones = {{{listed(n, '1')}}}", *each(n, "int64 k# = {#}")]
    return model([*nodes, work("x", "y")], listed(n, "float[?, ?] y#"), f"float[n, {n}] x", constants)


@shape
def chain(n):
    return model(each(n, work("v#", "v@")), f"float[?, ?] v{n}", f"{BIG} v0")


@shape
def idle_chain(n):
    nodes = each(n, "v@ = Identity(v#) " + "m# = Mul(v@, k#) y# = Tile(m#, twice)")
    return model(nodes, listed(n, "float[?, ?] y#"), f"{BIG} v0", each(n, "float k# = {#}"))


@shape
def sections_down_a_chain(n):
    nodes = ["s0 = Concat<axis = 0>(a, b)", *each(n, "s@ = Identity(s#) y#, z# = Split(x, s@)")]
    return model(nodes, listed(n, "float[?, ?] y#"), f"{BIG} x, int64[1] a, int64[1] b")


@shape
def diamonds(n):
    nodes = each(n, "a# = Sin(v#) b# = Cast<to = 1>(v#) c# = Sigmoid(b#) v@ = Mul(a#, c#)")
    return model(nodes, f"float[?, ?] v{n}", f"{BIG} v0")


@shape
def ladder(n):
    nodes = each(n, "u@ = Add(u#, v#) m# = Mul(u#, v#) v@ = Cast<to = 1>(m#)")
    return model(nodes, f"float[?, ?] u{n}, float[?, ?] v{n}", f"{BIG} u0, {BIG} v0")


@shape
def long_skips(n):
    down = each(n, "m# = MatMul(v#, w) " + work("m#", "v@"))
    up = [f"a{i} = Add(u{i}, v{n - i}) u{i + 1} = Softmax(a{i})" for i in range(n)]
    return model([*down, *up], f"float[?, ?] u{n}", f"{BIG} v0, {BIG} u0, float[4096, 4096] w")


@shape
def shape_arithmetic(n):
    step = "s# = Shape(v#) g# = Gather(s#, zero) t# = Concat<axis = 0>(g#, rest) r# = Reshape(v#, t#) v@ = Sin(r#)"
    return model(each(n, step), f"float[?, ?] v{n}", f"{BIG} v0", ["int64[1] rest = {-1}"])


def branches(condition):
    then, otherwise = (f"g () => (float[?, ?] {name}) {{ {work('v#', name)} }}" for name in ("t#", "e#"))
    return f"v@ = If<then_branch = {then}, else_branch = {otherwise}>({condition})"


@shape
def ifs(n):
    return model(each(n, branches("flag")), listed(n, "float[?, ?] v@"), f"{BIG} v0, bool flag")


@shape
def decided_ifs(n):
    return model(each(n, branches("flag")), f"float[?, ?] v{n}", f"{BIG} v0", ["bool flag = {1}"])


@shape
def wide_branches(n):
    def branch(name):
        constants, nodes = (
            listed(n, f"float k{name} = {{#}}"),
            each(n, f"m{name} = Mul(x, k{name}) " + work(f"m{name}", name)),
        )
        return f"g () => ({listed(n, f'float[?, ?] {name}')}) <{constants}> {{ {' '.join(nodes)} }}"

    choice = f"{listed(n, 'y#')} = If<then_branch = {branch('t#')}, else_branch = {branch('e#')}>(flag)"
    return model([choice, f"y = Sum({listed(n, 'y#')})"], "float[?, ?] y", constants=["bool flag = {1}"])


@shape
def wide_loop(n):
    carried = f"int64 i, bool on, {listed(n, f'{BIG} a#')}) => (bool more, {listed(n, 'float[?, ?] b#')}"
    body = f"g ({carried}) {{ more = Identity(on) {' '.join(each(n, work('a#', 'b#')))} }}"
    loop = f"{listed(n, 'y#')} = Loop<body = {body}>(count, , {listed(n, 'w#')})"
    return model(
        [*each(n, work("x#", "w#")), loop], listed(n, "float[?, ?] y#"), f"int64 count, {listed(n, f'{BIG} x#')}"
    )


FUNCTION = '<domain: "local", opset_import: ["" : 18]>'


@shape
def functions(n):
    defined = each(n, f"{FUNCTION} F# (a) => (b) {{ {work('a', 'b')} }}")
    return model(each(n, "y# = local.F#(x)"), listed(n, "float[?, ?] y#"), functions=defined)


@shape
def wide_function(n):
    defined = f"{FUNCTION} F ({listed(n, 'a#')}) => ({listed(n, 'b#')}) {{ {' '.join(each(n, work('a#', 'b#')))} }}"
    call = f"{listed(n, 'y#')} = local.F({listed(n, 'x#')})"
    return model([call], listed(n, "float[?, ?] y#"), listed(n, f"{BIG} x#"), functions=[defined])


@shape
def copies(n):
    nodes = each(n, "d# = MemcpyFromHost(x#) " + work("d#", "w#") + " y# = MemcpyToHost(w#)")
    return model(nodes, listed(n, "float[?, ?] y#"), listed(n, f"{BIG} x#"))
