"""What a run says of its data, its theory and its keys, beside what each study says."""

from collections.abc import Collection

import torch

from nnrmt.architectures import Compute
from nnrmt.running.cases import Case
from nnrmt.studies import NEED_TEST_ROWS, OVER_WIDTHS, USE_RIDGES
from nnrmt.studies.setup import Setup


def setup_notes(setup: Setup) -> list[str]:
    if not setup.has_task:
        return []
    architecture, notes = setup.architecture, [*setup.task.notes]
    if setup.data.preprocess:
        notes.append(f"The rows go through data.preprocess=[{','.join(setup.data.preprocess)}].")
        if not architecture.is_random:
            notes.append("Check that the network was trained on rows preprocessed in that way.")
    if _has_tf32_products(setup.compute):
        notes.append(
            "TF32 is turned on for matrix products, so precision=float32 keeps about three digits, "
            'and small eigenvalues are noise: call torch.set_float32_matmul_precision("highest").'
        )
    if setup.is_matrix_free:
        return notes
    geometry = setup.theory.geometry
    is_unit = architecture.weights.variance == 1
    rows = "The rows" if is_unit else "Times the weights' deviation, the rows"
    verdict = "not nearly" if geometry.objections() else "nearly"
    sizes = f"ε = {geometry.epsilon:.3g}, B = {geometry.b:.3g} and nε⁴ = {geometry.n_epsilon4:.3g}"
    return [*notes, f"{rows} have {sizes}: they are {verdict} orthonormal.", *setup.theory.notes]


def _has_tf32_products(compute: Compute) -> bool:
    is_on = compute.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return is_on and compute.precision == "float32"


def idle_keys(case: Case, overridden: Collection[str]) -> list[str]:
    """A note for each key that the user set, and that changes nothing."""
    setup, studies = case.setup, set(case.studies)
    reasons: dict[str, str] = {}
    if not studies & NEED_TEST_ROWS:
        reasons |= dict.fromkeys(["n_test", "test_data"], "this study takes no separate test rows")
    if not studies & USE_RIDGES:
        reasons |= dict.fromkeys(["ridges", "n_test", "test_data"], "this study fits no regression")
    if not studies & OVER_WIDTHS:
        reasons["widths"] = f"this study runs at width={setup.width} alone"
    elif setup.widths is not None and studies <= OVER_WIDTHS:
        reasons["width"] = "this study runs at the given widths"
    if setup.has_task and setup.task.teacher is None:
        reasons |= dict.fromkeys(["data.signal", "data.noise"], "the labels are the data's own")
    if setup.data.target != "single_index":
        reasons["data.link"] = "only data.target=single_index uses it"
    if setup.architecture.fixed_by:
        reasons["widths"] = f"the model has one width, since {setup.architecture.fixed_by}"
    reasons |= dict.fromkeys(setup.architecture.idle_keys, "the model does not take it")
    return [f"{key}= has no effect: {reasons[key]}." for key in overridden if key in reasons]
