import plot_kl


def test_the_readmes_plot_shows_the_manuals_figures():
    assert plot_kl.PLOT.read_text() == plot_kl.plot()
    assert "IQ3_KS" in plot_kl.plot()
    assert "|" not in plot_kl.plot()  # No other table is taken for it.
