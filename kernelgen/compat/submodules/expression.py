"""`loopy.expression`."""

from kernelgen.ir.numtype import NumpyType

__all__ = ["dtype_to_type_context"]


def dtype_to_type_context(target: object, dtype: object) -> str | None:
    """Return loopy's letter for the literals of a dtype. Scripts pass it on to `emit_call_insn`'s mapper."""
    known = NumpyType(dtype).dtype
    if known.kind in "iu":
        return "i"
    return {"float32": "f", "complex64": "f", "float64": "d", "complex128": "d", "bool": "b"}.get(known.name)
