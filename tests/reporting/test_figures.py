import matplotlib
import numpy as np
import pytest
from matplotlib import image, pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure as Canvas

import nnrmt
from nnrmt.reporting.figures import draw, render
from nnrmt.reporting.style import Style
from nnrmt.studies.charts import Curve, Figure, Panel, spectrum_panel

SMALL = "study=kernels kernels=[ck] n=20 dim=20 width=40 trials=1"


def drawn(panel):
    axes = (canvas := Canvas()).add_subplot()
    draw(axes, panel)
    canvas.draw_without_rendering()
    return axes


def line_from(low, high):
    ends = np.array([low, high], float)
    return drawn(Panel("", "", "", [Curve(ends, ends, "predicted")], log_x=True, log_y=True))


def labels_of(axes):
    low, high = axes.get_xlim()
    labels = axes.get_xticklabels(which="both")
    return [each for each in labels if each.get_text() and low <= each.get_position()[0] <= high]


def test_the_roles_take_their_colours_and_widths_from_the_style():
    x = np.arange(1.0, 4)
    curves = [Curve(x, x, role) for role in ("measured", "predicted", "limit")]
    rc = {"axes.prop_cycle": "cycler(color=['red', 'lime'])", "text.color": "white"}
    with matplotlib.rc_context(rc | {"lines.linewidth": 5}):
        lines = drawn(Panel("", "", "", curves)).get_lines()
    assert [to_hex(line.get_color()) for line in lines] == ["#ff0000", "#00ff00", "#ffffff"]
    assert lines[1].get_linewidth() == 5


def test_a_users_dollars_stay_text():
    odd = r"$\nonsense{$"
    curve = Curve(np.array([odd, "b"], object), np.ones(2), "measured", series=odd)
    assert render(Figure([Panel(odd, odd, odd, [curve])]), Style())["pdf"].startswith(b"%PDF")


@pytest.mark.parametrize(("low", "high"), [(125, 8000), (0.3, 4), (1e-7, 1), (3e4, 9e5)])
def test_the_labels_of_a_logarithmic_axis_have_one_form_and_stand_in_a_row(low, high):
    labels = labels_of(line_from(low, high))
    assert len(labels) > 2 and len({"^" in label.get_text() for label in labels}) == 1
    assert np.ptp([label.get_window_extent().y1 for label in labels]) < 0.01


def test_a_spectrum_over_decades_is_drawn_by_decade_under_its_law():
    rng, population = np.random.default_rng(0), np.geomspace(1e-4, 1, 400)
    features = rng.normal(size=(400, 1600)) * population[:, None] ** 0.5
    spectrum = np.linalg.eigvalsh(features @ features.T / 1600)[None]
    law = nnrmt.DeformedMarchenkoPastur(population, 0.25)
    panel = spectrum_panel("", "", spectrum, {"predicted": law})
    bars, curve = panel.items
    assert bars.density @ np.diff(np.log10(bars.edges)) == pytest.approx(1)
    middles = np.sqrt(bars.edges[1:] * bars.edges[:-1])[3:-3]
    assert np.interp(middles, curve.x, curve.y) == pytest.approx(bars.density[3:-3], rel=0.2)
    assert drawn(panel).get_xscale() == "log"


def test_a_narrow_positive_spectrum_keeps_a_linear_axis_and_its_law_starts_above_zero():
    spectrum = np.linspace(0.01, 1, 100)[None]
    panel = spectrum_panel("", "", spectrum, {"predicted": nnrmt.MarchenkoPastur(0.5)})
    assert not panel.log_x and panel.items[1].x.min() > 0


def test_heavy_tails_leave_the_bulk_several_bars():
    spectrum = np.random.default_rng(0).standard_cauchy((1, 2000))
    panel = spectrum_panel("", "", spectrum, {"predicted": nnrmt.MarchenkoPastur(0.5)})
    assert np.sum(np.abs(panel.items[0].edges) < 2) > 4 and "lie further out" in panel.remark


@pytest.mark.parametrize(("dim", "applies"), [(4000, True), (3, False)])
def test_a_limit_is_drawn_only_where_it_applies(dim, applies):
    report = nnrmt.run("concentration", n=10, dim=dim, widths=[20, 80], kernels=["ck"], trials=1)
    assert report.table.limit.notna().any()
    (panel,) = (axes for axes in report.plot().axes if "spectral distance" in axes.get_ylabel())
    pyplot.close()
    assert any(line.is_dashed() for line in panel.get_lines()) == applies


def test_the_command_line_takes_a_style_and_a_size(command, here):
    (here / "red.mplstyle").write_text("savefig.facecolor: red\nsavefig.dpi: 50\n")
    outcome = command(f"{SMALL} style=[ggplot,red.mplstyle] figure_size=[5,2]", figures=True)
    picture = image.imread(outcome.folder / "figures/kernels.png")
    assert picture.shape == (100, 250, 4) and picture[0, 0].tolist() == [1, 0, 0, 1]
    assert matplotlib.rcParams["savefig.dpi"] == "figure"


def test_a_sweep_in_another_style_keeps_its_jobs_and_redraws_its_summary(command):
    command(f"-m {SMALL} seed=0,1")
    again = command(f"-m {SMALL} seed=0,1 style=dark_background figure_size=[2,2]", figures=True)
    picture = image.imread(again.folder / "figures/summary_kernels_lambda_min.png")
    assert again.out.count(": kept") == 2
    assert picture.shape == (300, 300, 4) and picture[0, 0].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"style": "gplot"}, "did you mean ggplot"),
        ({"style": "gone.mplstyle"}, "is not there"),
        ({"figure_size": 5}, r"\[width,height\]"),
        ({"figure_size": [5, 5000]}, "to 50 inches"),
    ],
)
def test_a_wrong_style_or_size_is_refused(keys, message):
    with pytest.raises(nnrmt.InputError, match=message):
        nnrmt.run("kernels", **keys)
