from ort_ops.passes.report import Decision, FusedRegion, Report


def test_the_summary_groups_nodes_by_their_fate():
    report = Report("native", "profitable", notes=["A note."], user_nodes=["mine"])
    report.regions = [FusedRegion("fused", ("a", "b"), ("Tile", "Relu"), 2_500_000)]
    report.taken = [Decision("a", "Tile", "merged", region="fused")]
    report.declined = [Decision("c", "Split", "small"), Decision("d", "Cast", "alone"), Decision("e", "Cast", "alone")]
    assert str(report).splitlines() == [
        "Fused: 2 nodes merged into 1 region, saving about 2.5 MB of memory traffic a run",
        "Taken: 1 node, replaced",
        "  1 Tile: merged",
        "Declined: 3 nodes, left to ONNX Runtime",
        "  2 Cast: alone",
        "  1 Split: small",
        "Checked: 1 node of your own operators",
        "A note.",
    ]


def test_an_empty_report_says_so():
    assert str(Report("native", "all")) == "No node was replaced or fused."
