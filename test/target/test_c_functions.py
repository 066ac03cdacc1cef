"""Registered C functions with no result, with several, and with sub-arrays."""

import numpy as np
import pytest
from pymbolic import var
from support import SIZES, assert_refused, assert_same, error_of, random, run

import kernelgen as kg

# A definition is a macro where it can be, so that it serves every target and address space.
DEFINITIONS = {
    "split": "#define split(x, rest) (*(rest) = (x) - floor(x), floor(x))",
    "total": "#define total(x) ((x)[0] + (x)[1] + (x)[2])",
    "add3": "#define add3(x, y) ((y)[0] += (x)[0], (y)[1] += (x)[1], (y)[2] += (x)[2])",
    "inverse": """#define inverse(a, b) do { double det = (a)[0]*(a)[3] - (a)[1]*(a)[2]; \\
        (b)[0] = (a)[3]/det; (b)[1] = -(a)[1]/det; (b)[2] = -(a)[2]/det; (b)[3] = (a)[0]/det; } while (0)""",
    "scale": "#define scale(n, f, x, dx, y, dy) for (long q = 0; q < (n); ++q) (y)[q*(dy)] = (f)*(x)[q*(dx)]",
}


class Plain(kg.ScalarCallable):
    """A function whose results all have the type of its first operand."""

    def with_types(self, arg_id_to_dtype, callables_table):
        count = 2 if self.name == "split" else 1
        dtypes = {**arg_id_to_dtype, **{-1 - k: arg_id_to_dtype[0] for k in range(count)}}
        return self.copy(arg_id_to_dtype=dtypes), callables_table

    def generate_preambles(self, target):
        assert isinstance(target, kg.CFamilyTarget)
        yield self.name, DEFINITIONS[self.name]


class Scale(Plain):
    def emit_call_insn(self, insn, target, expression_to_code_mapper):
        assert self.is_ready_for_codegen() and isinstance(insn, kg.CallInstruction)
        x, factor = (expression_to_code_mapper(each).expr for each in insn.expression.parameters)
        source, result = self.arg_id_to_descr[0], self.arg_id_to_descr[-1]
        y = expression_to_code_mapper(insn.assignees[0]).expr
        return var("scale")(source.shape[0], factor, x, source.dim_tags[0].stride, y, result.dim_tags[0].stride), False


def kernel(domain, text, *declared):
    knl = kg.make_kernel(domain, text, [*declared, ...])
    for name in DEFINITIONS:
        knl = kg.register_callable(knl, name, (Scale if name == "scale" else Plain)(name))
    return knl


def in_groups(knl, loop="e"):
    return kg.split_iname(knl, loop, 4, outer_tag="g.0", inner_tag="l.0")


def test_several_results(target):
    knl = in_groups(kernel("{[e]: 0<=e<n}", "<> whole, <> rest = split(4*x[e])\ny[e], z[e] = split(whole/3 + rest)"))
    for n in SIZES:
        x = random(n)
        y, z = run(knl, target, x=x)
        value = np.floor(4 * x) / 3 + 4 * x % 1
        assert_same(y, np.floor(value))
        assert_same(z, value % 1)


def test_a_temporary_that_a_function_fills_is_private(target):
    text = """
    for e
        <> m[i,j] = a[e,j,i] + (3 if i == j else 0)
        [k,l]: inv[k,l] = inverse([k,l]: m[k,l])
        y[e,p] = sum(q, inv[p,q])
    end
    """
    knl = kernel("{[e,i,j,k,l,p,q]: 0<=e<n and 0<=i,j,k,l,p,q<2}", text, kg.TemporaryVariable("inv", shape=(2, 2)))
    for n in (0, 1, 7):
        a = random(n, 2, 2)
        expected = np.linalg.inv(a.transpose(0, 2, 1) + 3 * np.eye(2)).sum(2)
        assert_same(run(in_groups(knl), target, a=a), expected)


def test_a_function_that_prints_its_call_is_told_the_strides(target):
    text = "[i]: t[i,e] = scale([i]: a[e,m-1-i], f + e)\n[i]: y[g,i] = scale([i]: t[i,g], 2)"
    knl = kernel("{[e,g,i]: 0<=e,g<n and 0<=i<m}", text, kg.TemporaryVariable("t"), kg.GlobalArg("a", shape="n,m"))
    for n, m in ((1, 1), (5, 3), (2, 0)):
        a = random(n, m)
        assert_same(run(kg.tag_inames(knl, "e:g.0"), target, a=a, f=0.5), 2 * (0.5 + np.c_[:n]) * a[:, ::-1])


def test_a_result_with_earlier_values_keeps_them_for_the_function(target):
    text = "for e\n<> t[i] = e\n[j]: t[j] = add3([j]: a[e,j])\ny[e] = 2*total([j]: t[j])\nend"
    knl = kernel("{[e,i,j]: 0<=e<n and 0<=i,j<3}", text)
    a = random(7, 3)
    assert_same(run(in_groups(knl), target, a=a), 2 * (a.sum(1) + 3 * np.arange(7)))


def test_a_sub_array_at_an_offset_from_data_is_checked(target):
    text = "y[e] = total([j]: a[at[e] + j])\n[j]: z[at[e] + j] = add3([j]: a[j])"
    function = kg.compile(kernel("{[e,j]: 0<=e<n and 0<=j<3}", text, kg.GlobalArg("a,z", shape="m")), target)
    a = np.arange(5.0)
    y, z = (outputs := function(a=a, at=[2, 0])).y, outputs.z
    assert (y.tolist(), z.tolist()) == ([9, 3], [0, 1, 2, 1, 2])
    for bad in (3, -1):
        assert "out of bounds" in error_of(function, a=a, at=[0, bad], z=z)
        assert z.tolist() == [0, 1, 2, 1, 2]


def test_a_called_kernel_can_call_a_function():
    callee = kg.make_function("{[j]: 0<=j<3}", "[j]: y[j] = scale([j]: x[j], 3)", name="triple")
    knl = kg.merge([kernel("{[e,i]: 0<=e<n and 0<=i<3}", "[i]: b[i,e] = triple([i]: a[e,i])"), callee])
    assert_same(run(kg.tag_inames(knl, "e:g.0"), a=random(5, 3)), 3 * random(5, 3).T)


@pytest.mark.parametrize("target_name", ["reference", "c"])
def test_no_result(target_name, capfd):
    class Say(kg.ScalarCallable):
        def with_types(self, arg_id_to_dtype, callables_table):
            return self.copy(arg_id_to_dtype={0: np.int32}), callables_table

        def generate_preambles(self, target):
            yield "say", '#include <stdio.h>\nstatic void say(int k) { printf("%d;", k); fflush(stdout); }'

    knl = kg.register_callable(kg.make_kernel("{[i]: 0<=i<n}", "say(i*i) {if=i!=1}"), "say", Say("say"))
    run(knl, target_name, n=4)
    assert capfd.readouterr().out == "0;4;9;"


def test_a_function_can_print_its_calls_in_expressions(target):
    class Lerp(Plain):
        def emit_call(self, expression_to_code_mapper, expression, target):
            a, b = map(expression_to_code_mapper.rec, expression.parameters)
            return a + np.float64(0.25) * (b - a)

        def generate_preambles(self, target):
            return ()

    knl = kg.register_callable(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*mix(x[i] - 1, x[i] + 7)"), "mix", Lerp("mix"))
    assert_same(run(knl, target, x=random(5)), 2 * (random(5) + 1))


def test_a_registered_function_hides_a_mathematical_one():
    class Floor(Plain):
        def generate_preambles(self, target):
            return ()

    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = log2(x[i])")
    assert_same(run(kg.register_callable(knl, "log2", Floor("floor")), x=random(5)), np.floor(random(5)))


def test_a_function_is_told_its_target(compiled_target):
    class Named(Plain):
        def generate_preambles(self, target):
            yield "letters", f"#define letters(x) ((x) + {len(target.name)})"

    knl = kg.register_callable(kg.make_kernel("{:}", "y = letters(x)"), "letters", Named("letters"))
    assert run(knl, compiled_target, x=0) == len(compiled_target)


def test_counts_have_each_element_of_a_sub_array():
    knl = kg.add_dtypes(kernel("{[e,j]: 0<=e<n and 0<=j<3}", "[j]: y[e,j] = add3([j]: a[e,j])"), {"a": float})
    accesses = kg.get_mem_access_map(knl)
    assert [accesses.filter_by(variable=[name]).eval_and_sum({"n": 5}) for name in "ay"] == [15, 15]


def test_one_array_cannot_be_passed_for_an_operand_and_a_result():
    knl, a = kernel("{[i,j]: 0<=i,j<2}", "[i,j]: y[i,j] = inverse([i,j]: a[i,j])"), random(2, 2)
    assert "overlap" in error_of(run, knl, a=a, y=a)


def test_the_check_sees_every_element_of_a_sub_array():
    overlapping = kernel("{[e,j]: 0<=e<n and 0<=j<3}", "[j]: y[2*e + j] = add3([j]: a[e,j])")
    assert_refused(kg.tag_inames(overlapping, "e:g.0"), "y[2]")
    kg.check(kg.tag_inames(kernel("{[e,j]: 0<=e<n and 0<=j<3}", "[j]: y[3*e + j] = add3([j]: a[e,j])"), "e:g.0"))
    reading = kernel("{[e,j]: 0<=e<n and 0<=j<3}", "a[e] = total([j]: a[e + j])")
    assert_refused(kg.tag_inames(reading, "e:g.0"), "changes the result")
    carried = kernel("{[e,i,j]: 0<=e<n and 0<=i,j<3}", "<> t[i] = 0.0\n[j]: t[j] = add3([j]: a[e,j])\ny[0] = t[0]")
    assert_refused(kg.tag_inames(carried, "e:g.0"), "t[")


def test_a_transform_cannot_change_the_strides_that_a_function_gets():
    knl = kernel("{[e,j]: 0<=e<n and 0<=j<3}", "y[e] = total([j]: a[e,j])")
    tiled = kg.add_prefetch(kg.split_iname(knl, "e", 4), "a", ["e_inner"], default_tag=None)
    assert_same(run(tiled, a=random(6, 3)), random(6, 3).sum(1))
    assert_refused(kg.tag_array_axes(tiled, "a_fetch", "f,f"), "other strides")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("y[e] = total([j]: a[p[j]])", "not a fixed stride"),
        ("y[e] = total([j]: a[j//2])", "not a fixed stride"),
        ("<> t[j-1] = a[j]\ny[e] = total([i]: t[i-1])", "negative indices"),
        ("y[e] = split(a[e])", "takes 1 result, but for (float64) its with_types gives 2"),
        ("y[e], single[e] = split(a[e])", "takes a pointer to float64, but 'single' is float32"),
        ("<int32> k, y[k] = split(a[e])", "on which the place of y[k] depends"),
    ],
)
def test_mistakes(text, phrase):
    declared = [kg.GlobalArg("a", float, shape="n"), kg.GlobalArg("single", np.float32, shape="n")]
    knl = kernel("{[e,i,j]: 0<=e<n and 0<=i,j<3}", text, *declared)
    assert phrase in error_of(kg.emit, knl)
