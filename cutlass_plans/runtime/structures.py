"""A kernel's argument is a C++ struct with a twin in ctypes. The compiler checks that the two agree."""

import ctypes

_TRAITS = (
    (ctypes.c_void_p, "is_pointer_v"),
    (ctypes.c_float, "is_floating_point_v"),
    ((ctypes.Structure, ctypes.Array), "is_compound_v"),
)


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """Entries of a structure's `_fields_`, all of one type."""
    return [(name, kind) for name in names.split()]


def layout_asserts(structure: type[ctypes.Structure], cpp_type: str) -> str:
    """C++ that compiles only if `cpp_type` has the structure's fields and no others, in the same places and types."""
    lines = ["#include <cstddef>", "#include <type_traits>"]
    for name, kind, *_ in structure._fields_:
        field, member = getattr(structure, name), f"decltype({cpp_type}::{name})"
        trait = next((trait for kinds, trait in _TRAITS if issubclass(kind, kinds)), "is_integral_v")
        same = f"offsetof({cpp_type}, {name}) == {field.offset} && sizeof({member}) == {field.size}"
        lines.append(f'static_assert({same} && std::{trait}<{member}>, "{name} differs from its twin in Python");')
        if issubclass(kind, ctypes.Structure):
            lines.append(layout_asserts(kind, member))
    # A structured binding must name every field, so it finds one that only C++ has, even in the padding at the end.
    names = ", ".join(name for name, *_ in structure._fields_)
    lines.append(f"inline void bind_fields(const {cpp_type}& all) {{ [[maybe_unused]] const auto& [{names}] = all; }}")
    return "\n".join(lines)
