import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelgen as kg

TEXT = (
    "for i\n <float32>t = sum(k, a[i,k]*2.5) {id=s}\n if t > 0 and i%2 == 1\n  b[i] += min(t, -1)**2 {dep=s}\n end\nend"
)
DOMAIN = "[n] -> {[i,k]: 0<=i,k<n and exists e: k = 2e}"
EDITS = st.lists(
    st.tuples(st.integers(0, 150), st.integers(0, 4), st.text("ikn01 ,.:=<>()[]{}*/%-\n$é", max_size=2)),
    min_size=1,
    max_size=3,
)


@given(EDITS, st.booleans())
@settings(max_examples=40 * settings().max_examples)
def test_mutated_text_gives_a_kernel_or_an_error_of_ours(edits, is_in_domain):
    text = DOMAIN if is_in_domain else TEXT
    for position, length, insertion in edits:
        position %= len(text)
        text = text[:position] + insertion + text[position + length :]
    try:
        knl = kg.make_kernel(*((text, TEXT) if is_in_domain else (DOMAIN, text)))
        assert knl.name in kg.emit(kg.add_dtypes(knl, {"a,b": float})).code
    except kg.KernelgenError as error:
        assert str(error)


@pytest.mark.parametrize("value", ["(i, 1)**2", "2/[i, 1]", "()//2", "i % (i, 1)", "(i, 1) + 1"])
def test_a_tuple_is_no_operand(value):
    with pytest.raises(kg.KernelgenError, match="a tuple or several results cannot stand here"):
        kg.make_kernel("{[i]: 0<=i<n}", f"b[i] = {value}")
