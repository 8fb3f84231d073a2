"""Operators that never fuse."""

from ort_ops.ops.table import always, define

define("CastLike", idle_if_alike=always)
define("CumSum", host_inputs=(1,))
define("Dropout", host_inputs=(1, 2))
define("If", host_inputs=(0,))
define("Loop", host_inputs=(0, 1))
define("NonMaxSuppression", host_inputs=(2, 3, 4))
define("TopK", host_inputs=(1,))
