"""Which mixtures of devices torch accepts in one call. Where in doubt, these rules refuse."""

from nnrmt.numerics.samples import tensors_in
from tests.devices.pretend.cards import card_of

_BINARY = """add sub mul div truediv floordiv mod remainder pow lt le gt ge eq ne and or xor
    maximum minimum where masked_fill fill"""
# These take a CPU tensor with no axes for a number, unless they would have to write to it.
_READ_SCALARS = {
    form.format(name) for name in _BINARY.split() for form in ("{}", "__{}__", "__r{}__")
}
_READ_SCALARS_IN_PLACE = {
    form.format(name) for name in _BINARY.split() for form in ("{}_", "__i{}__")
}
# These answer on the device of their first argument, wherever the others are.
_ANYWHERE = """copy_ view_as expand_as reshape_as new_tensor new_full backward grad __set__
    __deepcopy__ _has_compatible_shallow_copy_type"""


def card_for(name, args, tensors):
    """The card on which a call runs, or None for the CPU."""
    cards = set(map(card_of, tensors))
    if len(cards) > 1:
        cards = set(map(card_of, _bound_together(name, args, tensors)))
    if len(cards) > 1:
        found = " and ".join(sorted(str(card.device) if card else "cpu" for card in cards))
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, found {found}")
    return cards.pop() if cards else None


def _bound_together(name, args, tensors):
    """The tensors that must share a device."""
    first = tensors[0]
    if name in _ANYWHERE.split():
        return [first]
    if name in ("__getitem__", "__setitem__"):
        # Indices may stay on the CPU. Without any, an assignment is a copy, which may cross.
        indices = [index for index in tensors_in(args[1]) if index.ndim]
        values = [value for value in tensors_in(args[2:]) if value.ndim] if indices else []
        return [first, *filter(card_of, indices), *values]
    if name in _READ_SCALARS | _READ_SCALARS_IN_PLACE:
        written = [first] if name in _READ_SCALARS_IN_PLACE else []
        return written + [tensor for tensor in tensors if tensor.ndim or card_of(tensor)]
    return tensors
