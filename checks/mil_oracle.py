"""Hands MIL text and Core ML packages to coremltools, and holds our types against its own.

The reader shares nothing with our parser, and fails on any line that it does not understand.
"""

import ast
import re
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function, types

TYPE = r"(?:tensor<\w+, ?\[[\d, ]*\]>|\w+)"
STATEMENT = re.compile(rf"({TYPE}) (\w+) = (\w+)\((.*?)\)\[(.*)\];")
ATTRIBUTE = re.compile(rf"(\w+) ?= ?({TYPE})\((BLOBFILE\(.*?\)\)|[^()]*)\)(?:, |$)")
ARGUMENT = re.compile(r"(\w+) ?= ?(?:(\w+)|\(([\w, ]+)\))(?:, ?|$)")

Type = tuple[str, tuple[int, ...]]


def parse_type(text: str) -> Type:
    tensor = re.fullmatch(r"tensor<(\w+), ?(\[.*\])>", text)
    return (tensor[1], tuple(ast.literal_eval(tensor[2]))) if tensor else (text, ())


def type_of(variable: Any) -> Type:
    name = types.builtin_to_string(variable.dtype)
    return "string" if name == "str" else name, tuple(variable.shape)


def spell(variable: Any) -> str:
    dtype, shape = type_of(variable)
    return f"tensor<{dtype}, {list(shape)}>" if shape else dtype


def numpy_type(dtype: str) -> Any:
    return types.nptype_from_builtin(types.string_to_builtin(dtype))


def literal(declared: str, text: str) -> Any:
    """A literal's value. A tensor in a weight file stands as ones."""
    dtype, shape = parse_type(declared)
    if dtype == "string":
        return ast.literal_eval(text)
    if text.startswith("BLOBFILE"):
        return np.ones(shape, numpy_type(dtype))
    text = re.sub(r"-?0x[\w.+-]+", lambda number: repr(float.fromhex(number[0])), text)
    value = np.array(ast.literal_eval(text.title()), numpy_type(dtype))
    assert value.shape == shape, text
    return value[()]


def whole(pattern: re.Pattern[str], text: str) -> list[Any]:
    assert not pattern.sub("", text), f"cannot read {text}"
    return pattern.findall(text)


def infer_text(text: str) -> int:
    """Builds each statement in coremltools, checks its type, and returns how many there were."""
    version, build_info, brace, signature, *body, returned, end = map(str.strip, text.splitlines())
    assert (version, brace, end) == ("program(1.3)", "{", "}")
    assert build_info.startswith("[buildInfo = ")
    parameters = signature.removeprefix("func main<ios18>(").removesuffix(") {")
    inputs = {}
    for declared, name in whole(re.compile(rf"({TYPE}) (\w+)(?:, |$)"), parameters):
        dtype, shape = parse_type(declared)
        inputs[name] = mb.placeholder(shape, dtype=types.string_to_builtin(dtype))

    with Function(inputs, opset_version=ct.target.iOS18) as function:
        known = dict(function.inputs)
        for line in body:
            statement = STATEMENT.fullmatch(line)
            assert statement, f"cannot read {line}"
            declared, name, op, arguments, attributes = statement.groups()
            given = {key: literal(*value) for key, *value in whole(ATTRIBUTE, attributes)}
            for key, one, several in whole(ARGUMENT, arguments):
                given[key] = known[one] if one else [known[n] for n in re.findall(r"\w+", several)]
            assert name not in known, line
            known[name] = getattr(mb, op)(**given)
            assert type_of(known[name]) == parse_type(declared), line
        outputs = returned.removeprefix("} -> (").removesuffix(");")
        function.set_outputs([known[name.strip()] for name in outputs.split(",")])
    return len(body)


def infer_package(path: Path) -> tuple[Any, Any]:
    """Loads a package, checks each declared type, and returns its spec and its main function."""
    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    main = load(spec, spec.specificationVersion, model.weights_dir).functions["main"]
    inferred = {one.name: one for op in main.operations for one in op.outputs} | dict(main.inputs)
    function = spec.mlProgram.functions["main"]
    for op in function.block_specializations[function.opset].operations:
        for output in op.outputs:
            tensor, found = output.type.tensorType, inferred[output.name]
            assert tuple(size.constant.size for size in tensor.dimensions) == tuple(found.shape)
            assert tensor.dataType == types.BUILTIN_TO_PROTO_TYPES[found.dtype], output.name
    for port in [*spec.description.input, *spec.description.output]:
        array, found = port.type.multiArrayType, inferred[port.name]
        assert tuple(array.shape) == tuple(found.shape), port.name
        dtype = array.ArrayDataType.Name(array.dataType).lower().replace("float", "fp")
        assert dtype == type_of(found)[0], port.name
    return spec, main
