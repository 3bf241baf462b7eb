"""The tree of weights as NNX modules, whose attributes name each array, and back as plain containers."""

from typing import Any

from flax import nnx

from jfsm.models.layers.products import Slot


class Group(nnx.Module):
    """A layer, or one of its parts. It holds weights, and the decoder computes with them."""

    def __init__(self, members: dict[str, Any], kind: type[nnx.Param] = nnx.Param) -> None:
        for name, member in members.items():
            setattr(self, name, _named(member, nnx.LoRAParam if name == "lora" else kind))


def _named(node: Any, kind: type[nnx.Param]) -> Any:
    if isinstance(node, dict):
        return Group(node, kind)
    if isinstance(node, list):
        return nnx.List([_named(item, kind) for item in node])
    return node if isinstance(node, Slot) else kind(node)


def plain(node: Any) -> Any:
    """The weights in dicts and lists, which `jit` flattens far faster than NNX modules."""
    if isinstance(node, nnx.Variable):
        return node.get_value()
    if isinstance(node, nnx.List):
        return [plain(item) for item in node]
    if isinstance(node, Group):
        kinds = (nnx.Variable, nnx.List, Group, Slot)
        return {name: plain(member) for name, member in vars(node).items() if isinstance(member, kinds)}
    return node
