"""The keys `data` and `test_data` as the recipe of a task."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from nnrmt.data import sources
from nnrmt.data.files import read_file, read_frame
from nnrmt.data.sources import Recorded
from nnrmt.data.task import Recipe
from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of, several
from nnrmt.numerics.entries import ENTRY_LAWS
from nnrmt.running import plugins
from nnrmt.running.arguments import call, only, parameters, refuse_unknown, split
from nnrmt.running.groups import entries
from nnrmt.running.options import Config

_SHAPED = {
    "sphere": sources.Sphere,
    "anisotropic": sources.Anisotropic,
    "gaussian_mixture": sources.Mixture,
}
_OF_A_RECIPE = parameters(Recipe, but=["source", "test", "most_rows"])
_OF_A_FRAME = parameters(read_frame, but=["frame", "labelled"])
_OF_A_FILE = parameters(read_file, but=["path"])

Classes = Sequence[object] | None


def recipe(config: Config, test_data: Any) -> Recipe:
    common, rest = split(config, _OF_A_RECIPE)
    name = "custom" if "_target_" in config else config.get("name")
    one_of("data", name, [*ENTRY_LAWS, *_SHAPED, "digits", "file", "custom"])
    if name in (*ENTRY_LAWS, *_SHAPED):
        if test_data is not None:
            raise InputError(f"data={name} draws its own test rows: leave test_data out.")
        if name in _SHAPED:
            return Recipe(call("data", _SHAPED[name], rest, _OF_A_RECIPE, ["entries"]), **common)
        refuse_unknown("data.", config, ["name", "variance", "gaussian_share", *_OF_A_RECIPE])
        return Recipe(sources.Synthetic(entries("data", rest)), **common)

    chosen = rest.pop("classes", None)
    classes = None if chosen is None else several("data.classes", chosen, lambda key, label: label)
    test = _test_source(test_data, rest, classes)
    make: Callable[..., Recipe] = partial(Recipe, test=test, **common)
    if name == "digits":
        images, digits = call("data", sources.digits, rest, [*_OF_A_RECIPE, "classes"])
        return make(Recorded(images, digits, classes))
    if name == "file":
        return make(_from_file(rest, classes))
    if isinstance(rest["_target_"], str):
        return make(Recorded.of(plugins.build("data", rest), classes))
    refuse_unknown("data.", rest, ["_target_", *_OF_A_FRAME, *_OF_A_RECIPE, "classes"])
    return make(_from_python(rest["_target_"], rest, classes), most_rows=None)


def _test_source(given: Any, config: Config, classes: Classes) -> Recorded | None:
    """It is read with the keys of `data`, so the two must be laid out alike."""
    if not isinstance(given, str):
        return None if given is None else _from_python(given, config, classes)
    if config.get("label_path") is not None:
        raise InputError(
            "test_data cannot share data.label_path: keep the labels in each file of samples."
        )
    return _from_file(only(config, _OF_A_FILE) | {"path": given}, classes)


def _from_file(config: Config, classes: Classes) -> Recorded:
    file = call("data", read_file, config, [*_OF_A_RECIPE, "classes"])
    notes = tuple(f"In {config['path']}: {note}" for note in file.notes)
    return Recorded(file.x, file.y, classes, notes)


def _from_python(given: Any, config: Config, classes: Classes) -> Recorded:
    first, *labels = given if isinstance(given, tuple | list) and given else [given]
    if not isinstance(first, pd.DataFrame):
        return Recorded.of(given, classes)
    frame = read_frame(first, labelled=bool(labels), **only(config, _OF_A_FRAME))
    if frame.y is not None and labels:
        raise InputError("data.label_column and the pair's second item both give the labels.")
    labels = labels if frame.y is None else [frame.y]
    return Recorded.of((frame.x, *labels), classes, frame.notes)
