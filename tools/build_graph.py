"""The graph builder: `python tools/build_graph.py IN -o OUT` is `ort-ops rewrite IN -o OUT`, with the same options."""

import sys

from ort_ops.cli import main

if __name__ == "__main__":
    main(["rewrite", *sys.argv[1:]])
