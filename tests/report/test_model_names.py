"""The names of nnU-Net's own models in figures."""

from matplotlib.figure import Figure

from nnunet_sunetpp.report.plotting import add_legend


def test_add_legend_shortens_only_stock_model_names():
    figure = Figure(layout="constrained")
    names = ["nnUNetTrainer__nnUNetPlans__2d", "nnUNetTrainerDA5__myPlans__2d_b", "sunetpp:width=8"]
    add_legend(figure.subplots(), names)
    actual = [text.get_text() for text in figure.legends[0].get_texts()]
    assert actual == ["Stock nnU-Net 2D", "Stock nnU-Net DA5 myPlans 2D b", "sunetpp:width=8"]
