"""What a run says of its data and its keys, beside what each study says of its theory."""

from collections.abc import Collection

from nnrmt.config.cases import Case
from nnrmt.studies.models import Custom
from nnrmt.studies.models.modules import ModuleModel
from nnrmt.studies.setup import Setup

_OVER_WIDTHS = {"concentration", "ridge", "training"}


def data_notes(setup: Setup) -> list[str]:
    if not setup.has_task:
        return []
    geometry, notes = setup.theory.geometry, list(setup.task.notes)
    if setup.data.preprocess:
        notes.append(f"The rows go through data.preprocess=[{','.join(setup.data.preprocess)}].")
        if isinstance(setup.model, ModuleModel) and setup.model.checkpoint:
            notes.append("Check that the checkpoint was trained on rows preprocessed in that way.")
    rows = "The rows" if setup.weights.variance == 1 else "Times the weights' deviation, the rows"
    verdict = "not nearly" if geometry.objections() else "nearly"
    sizes = f"ε = {geometry.epsilon:.3g}, B = {geometry.b:.3g} and nε⁴ = {geometry.n_epsilon4:.3g}"
    return [*notes, f"{rows} have {sizes}: they are {verdict} orthonormal."]


def idle_keys(case: Case, overridden: Collection[str]) -> list[str]:
    """A note for each key that the command line set, and that changes nothing."""
    setup = case.setup
    reasons: dict[str, str] = {}
    if "ridge" not in case.studies:
        reasons |= dict.fromkeys(["ridges", "n_test"], "only study=ridge uses it")
    if not _OVER_WIDTHS & set(case.studies):
        reasons["widths"] = f"this study runs at width={setup.width} alone"
    elif setup.widths is not None and set(case.studies) <= _OVER_WIDTHS:
        reasons["width"] = "this study runs at the given widths"
    if setup.has_task and setup.task.teacher is None:
        reasons |= dict.fromkeys(["data.signal", "data.noise"], "the labels are the data's own")
    if setup.data.target != "single_index":
        reasons["data.link"] = "only data.target=single_index uses it"
    if isinstance(setup.model, Custom):
        takes = {"width": setup.model.takes_width, "activation": setup.model.takes_activation}
        reasons |= {key: "model=custom does not take it" for key in takes if not takes[key]}
    return [f"{key}= has no effect: {reasons[key]}." for key in overridden if key in reasons]
