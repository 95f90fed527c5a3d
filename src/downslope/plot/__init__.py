"""Pictures of fits, descents and studies. Each takes `ax=` and returns Matplotlib axes."""

from downslope.plot.centres import clusters
from downslope.plot.choice import picture
from downslope.plot.classes import classifier
from downslope.plot.curves import curve
from downslope.plot.densities import density
from downslope.plot.diagnostics import predicted, residuals
from downslope.plot.histories import history, parameters, row_counts
from downslope.plot.inference import bootstrap, correlations, profiles
from downslope.plot.landscapes import animation, landscape, volume
from downslope.plot.penalties import penalty_path
from downslope.plot.reports import write_report, write_study_report
from downslope.plot.sweeps import paths, sweep

__all__ = [
    "animation",
    "bootstrap",
    "classifier",
    "clusters",
    "correlations",
    "curve",
    "density",
    "history",
    "landscape",
    "parameters",
    "paths",
    "penalty_path",
    "picture",
    "predicted",
    "profiles",
    "residuals",
    "row_counts",
    "sweep",
    "volume",
    "write_report",
    "write_study_report",
]
