"""The ways to lay a table's rows out on the device."""

from jfsm.tokens.host_table import HostTable
from jfsm.tokens.layouts.class_rows import ClassRows
from jfsm.tokens.layouts.dense_rows import DenseRows
from jfsm.tokens.layouts.layout import Layout
from jfsm.tokens.layouts.packed_rows import PackedRows

LAYOUTS: dict[str, type[Layout]] = {layout.name: layout for layout in (ClassRows, DenseRows, PackedRows)}

_SPARSE = 8  # A packed move takes about four times the bytes of an entry, so packing then halves the table.


def best_layout(table: HostTable) -> type[Layout]:
    if ClassRows.is_ordinary(table) or _SPARSE * len(table.source) > table.entries:
        return ClassRows
    return PackedRows


__all__ = ["LAYOUTS", "ClassRows", "DenseRows", "Layout", "PackedRows", "best_layout"]
