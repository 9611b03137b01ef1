"""q.plot's figures, read back by an XML parser."""

from xml.etree import ElementTree

import pytest


@pytest.fixture
def draw(run_qhost, tmp_path):
    def run(figure, setup=""):
        result = run_qhost("-e", f'local q = require "qhost" {setup} q.plot.save("new/a.svg", {figure})')
        assert result.returncode == 0, result.stderr
        return ElementTree.parse(tmp_path / "new/a.svg").getroot()

    return run


def texts(svg):
    return [text.text for text in svg.findall(".//{*}text")]


def points(svg, tag="polyline"):
    return [
        [tuple(map(float, point.split(","))) for point in shape.get("points").split()]
        for shape in svg.findall(".//{*}" + tag)
    ]


def value_at(svg, y):
    """Reads a height off the labels of the vertical axis."""
    ticks = [t for t in svg.findall(".//{*}text") if t.get("text-anchor") == "end"]
    (y0, v0), (y1, v1) = [(float(t.get("y")) - 4, float(t.text)) for t in (ticks[0], ticks[-1])]
    return v0 + (y - y0) / (y1 - y0) * (v1 - v0)


def test_a_spread_is_drawn_where_its_axis_says(draw):
    svg = draw("{ series = { q.plot.spread('seeds', { { 1, 2, 9 }, { 3, 6 }, { 2, 0 / 0, 5 } }) } }")
    assert [value_at(svg, y) for _, y in points(svg)[0]] == pytest.approx([2, 4, 7], abs=0.01)
    band = [value_at(svg, y) for _, y in points(svg, "polygon")[0]]
    assert band == pytest.approx([3, 6, 9, 5, 2, 1], abs=0.01)
    assert "seeds" in texts(svg)


def test_text_stays_text(draw):
    svg = draw(r"""{ title = '</svg><b a="%s">&', series = { { name = "\0\27\255é", y = { 1, 2 } } } }""")
    assert {'</svg><b a="%s">&', "  \ufffdé"} <= set(texts(svg))


def test_gaps_break_a_line(draw):
    svg = draw("{ series = { { y = { 1, 2, 0 / 0, 3, nil, 4, 5, 6, math.huge, false } } } }")
    assert [len(line) for line in points(svg)] == [2, 3]
    assert len(svg.findall(".//{*}circle")) == 1


@pytest.mark.parametrize(
    "values", ["0, 0", "7, 7", "1, 1 + 1e-15", "1, 1 + 1e-9", "-1.7e308, 1.7e308", "0, 5e-324", "1e-9, 3e-9"]
)
def test_any_range_has_distinct_ticks(draw, values):
    svg = draw(f"{{ series = {{ {{ y = {{ {values} }} }} }} }}")
    ticks = [float(t.text) for t in svg.findall(".//{*}text") if t.get("text-anchor") == "end"]
    assert 2 <= len(ticks) <= 12 and ticks == sorted(set(ticks))
    assert all(0 <= y <= float(svg.get("height")) for _, y in points(svg)[0])


def test_an_empty_panel_says_so(draw):
    assert "no data" in texts(draw("{ panels = { { series = { { y = {} } } }, { series = {} } } }"))


def test_a_long_series_stays_small_and_keeps_its_spike(draw):
    setup = "local y = {} for i = 1, 1e5 do y[i] = i % 7 == 0 and 0 / 0 or math.sin(i) end y[54321] = 40"
    svg = draw("{ series = { { y = y } } }", setup)
    (line,) = points(svg)
    assert len(line) < 1300
    assert value_at(svg, min(y for _, y in line)) == pytest.approx(40, abs=0.05)


def test_a_misspelt_field_is_named(run_qhost):
    result = run_qhost("-e", 'require("qhost").plot.svg { series = { { y = {}, nmae = "a" } } }')
    assert "did you mean 'name'" in result.stderr


def test_marks_stand_at_their_places(draw):
    svg = draw("{ series = { { y = { 1, 2, 3 } } }, marks = { { x = 1 }, { x = 2, to = 3, alarm = true } } }")
    (left, _), (middle, _), (right, _) = points(svg)[0]
    line, stretch = svg.findall(".//{*}path")[-2:]
    assert line.get("d").startswith(f"M{left} ") and line.get("stroke-dasharray")
    assert stretch.get("d").startswith(f"M{middle} ") and f"H{right}V" in stretch.get("d")
    assert stretch.get("fill") == "#cf222e"
