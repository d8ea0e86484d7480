"""A program as C++ or CUDA, in the vocabulary that the preludes in `tf_ops/` share.

`Program` has validated itself, so only known operation names and numbers reach the text.
"""

import sys
from collections.abc import Iterable

from keras_optx.ir.program import ROUNDINGS, Level, Node, Program

_CPP_TYPES = {"float32": "float", "float64": "double", "float16": "Float16", "bfloat16": "Bfloat16"}

_TEMPLATE = """\
using Element = {element};
#include "{target}/prelude.h"
{includes}
namespace optx {{

struct Program {{
static constexpr Signature kSignature = {{sizeof(Element), {signature}}};
static constexpr uint64_t kNarrowColumns = {narrow_columns};
using Gradient = {gradient};

static constexpr double Order(int norm) {{
constexpr double kOrders[] = {{{orders}}};
return kOrders[norm];
}}

static OPTX_INLINE void Prepare([[maybe_unused]] const double* scalars, [[maybe_unused]] Element* uniforms) {{
{prepare}
}}

template <class Threads>
static OPTX_INLINE void Run(Threads team, [[maybe_unused]] const Gradient* g, void* const* columns,
    [[maybe_unused]] const Element* uniforms, [[maybe_unused]] int64_t position, int64_t rows, int64_t width,
    [[maybe_unused]] double* norms) {{
{run}
}}
}};

}}  // namespace optx

#include "{target}/entry.h"
"""


def kernel_source(program: Program, target: str) -> str:
    """`target` is `"cpu"` or `"cuda"`."""
    signature = (
        int(program.reads_gradient),
        int(program.works_by_rows),
        len(program.per_row),
        _bits(column for column, per_row in enumerate(program.per_row) if per_row),
        _bits(column for column, _ in program.writes),
        program.scalar_count,
        len(program.hoisted),
        len(program.norms),
        _type_name(program.gradient_dtype),
        f"{{{', '.join(map(_type_name, program.storage))}}}",
    )
    narrow = [column for column, dtype in enumerate(program.storage) if dtype != program.dtype]
    rounds = narrow or program.gradient_dtype != program.dtype or any(node.op in ROUNDINGS for node in program.nodes)
    return _TEMPLATE.format(
        target=target,
        includes=f'#include "{target}/narrow.h"\n' if rounds else "",
        element=_CPP_TYPES[program.dtype],
        gradient=_CPP_TYPES[program.gradient_dtype],
        narrow_columns=_bits(narrow),
        signature=", ".join(map(str, signature)),
        orders=", ".join([min(order, sys.float_info.max).hex() for _, order in program.norms] or ["0"]),
        prepare="\n".join(_prepare(program)),
        run="\n".join(_run(program)),
    )


def _type_name(dtype: str) -> str:
    return f"Type::k{dtype.capitalize()}"


def _bits(columns: Iterable[int]) -> str:
    return f"{sum(1 << column for column in columns)}ull"


def _address(load: Node) -> str:
    return f"{'g' if load.op == 'gradient' else f'c{load.argument}'} + start + i"


def _define(program: Program, index: int) -> str:
    op, inputs, argument = program.nodes[index]
    if op == "constant":
        value = argument.hex()
    elif op == "scalar":
        value = f"scalars[{argument}]"
    elif op == "column" and program.per_row[argument]:
        value = f"Broadcast(c{argument}[row])"
    elif op in ("gradient", "column"):
        value = f"Load({_address(program.nodes[index])}, lanes)"
    elif op == "row_mean":
        value = f"Broadcast(team.Total(sum{index}) / width)"
    else:
        operands = [*(f"v{i}" for i in inputs), *(["position + start + i"] if op == "dither" else [])]
        value = f"op::{op}{f'<{argument}>' if op in ROUNDINGS else ''}({', '.join(operands)})"
    return f"[[maybe_unused]] const auto v{index} = {value};"


def _prepare(program: Program) -> list[str]:
    return [
        *(_define(program, index) for index in program.ancestors(program.hoisted, Level.UNIFORM)),
        *(f"uniforms[{slot}] = v{index};" for slot, index in enumerate(program.hoisted)),
    ]


def _element_loop(program: Program, needs: Iterable[int], results: list[str]) -> list[str]:
    loads_first = sorted(program.ancestors(needs, Level.ELEMENT), key=lambda index: bool(program.nodes[index].inputs))
    loads = [program.nodes[index] for index in loads_first if not program.nodes[index].inputs]
    return [
        "team.ForEachVector(width, [&]([[maybe_unused]] int64_t i, [[maybe_unused]] int lanes) OPTX_INLINE_LAMBDA {",
        *(f"team.ReadAhead({_address(node)}, width);" for node in loads if not program.writes),
        *(_define(program, index) for index in loads_first),
        *results,
        "});",
    ]


def _row(program: Program) -> list[str]:
    lines = []
    for index, (node, level) in enumerate(zip(program.nodes, program.levels, strict=True)):
        if node.op == "row_mean":
            lines.append(f"PowerSum<1> sum{index};")
            add = f"sum{index}.Add(FirstLanes(v{node.inputs[0]}, lanes));"
            lines += _element_loop(program, node.inputs, [add])
        if level == Level.ROW:
            lines.append(_define(program, index))
    in_loop = [f"norm{k}.Add(FirstLanes(v{node}, lanes));" for k, (node, _) in enumerate(program.norms)]
    for column, result in program.writes:
        if program.per_row[column]:
            lines.append(f"team.StoreForRow(c{column} + row, v{result});")
        else:
            in_loop.append(f"Store(c{column} + start + i, v{result}, lanes);")
    return lines + _element_loop(program, program.results, in_loop)


def _run(program: Program) -> list[str]:
    columns, norms = enumerate(_CPP_TYPES[dtype] for dtype in program.storage), range(len(program.norms))
    return [
        *(f"[[maybe_unused]] auto* const c{c} = static_cast<{kind}*>(columns[{c}]);" for c, kind in columns),
        *(f"const Vector v{index} = Broadcast(uniforms[{i}]);" for i, index in enumerate(program.hoisted)),
        *(f"Norm<Program, {k}> norm{k};" for k in norms),
        *([] if program.works_by_rows else ["width *= rows;", "rows = 1;"]),
        "for (int64_t row = 0; row < rows; ++row) {",
        "[[maybe_unused]] const int64_t start = row * width;",
        *_row(program),
        "}",
        *(f"norm{k}.MergeInto(norms + {k});" for k in norms),
    ]
