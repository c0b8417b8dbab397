import nnrmt
from nnrmt.running.api import request_of
from nnrmt.running.cases import cases_of

QUIET = {"progress": False, "device": "cpu", "ridges": [0.001]}
DIGITS = {"data": "digits", "preprocess": ["centre", "unit_norm"]}


def run(study, **keys):
    return nnrmt.run(study, **QUIET | keys)


def setup_of(study, **keys):
    """What `run` hands to the study, which holds the rows and the trials' seeds."""
    return cases_of(request_of({"study": study, **QUIET, **keys}).config)[0].setup


def says(report, words):
    return any(words in note for note in report.notes)


def means(report, quantity, kernel="ck", by="width"):
    """The means over the trials, with the standard error of measured − predicted."""
    rows = report.table.query("quantity == @quantity and kernel == @kernel")
    groups = rows.assign(gap=rows.measured - rows.predicted).groupby(by, dropna=False)
    values = ["measured", "predicted", "limit", "predicted_std"]
    return groups[values].mean().assign(error=groups.gap.sem())


def agree(found, share, errors=3):
    """Within the theory's own accuracy, and some standard errors."""
    allowed = share * found.predicted.abs() + errors * found.error
    return len(found) > 0 and ((found.measured - found.predicted).abs() <= allowed).all()
