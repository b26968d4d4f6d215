"""Writes ops that coremltools holds as MIL text, and runs that text with anetrain."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.libmilstoragepython import _BlobStorageWriter
from mil_oracle import spell, type_of
from safetensors.numpy import load_file, save_file


class Text:
    """The statements of a function, with their tensors in a file that coremltools writes."""

    def __init__(self, folder: Path) -> None:
        self.lines: list[str] = []
        self.weights = _BlobStorageWriter(str(folder / "w.bin"))

    def literal(self, variable: Any) -> str:
        (dtype, shape), value = type_of(variable), np.array(variable.val)
        if shape and dtype not in ("bool", "int32"):
            flat = value.flatten().view(np.uint16) if dtype == "fp16" else value.flatten()
            offset = getattr(self.weights, f"write_{dtype}_data")(flat)
            text = f'BLOBFILE(path = string("@model_path/w.bin"), offset = uint64({offset}))'
        else:
            text = str(value.tolist()).lower() if dtype != "string" else f'"{value}"'
        return f"{spell(variable)}({text})"

    def argument(self, given: Any) -> str:
        if isinstance(given, list | tuple):
            return f"({', '.join(map(self.argument, given))})"
        if given.op is None or given.op.op_type != "const":
            return given.name
        name = f"constant{len(self.lines)}"
        self.lines.append(f"{spell(given)} {name} = const()[val = {self.literal(given)}];")
        return name

    def add(self, op: Any) -> None:
        given = {key: value for key, value in op.inputs.items() if value is not None}
        results = ", ".join(f"{spell(one)} {one.name}" for one in op.outputs)
        if op.op_type == "constexpr_affine_dequantize":
            call = f"()[{', '.join(f'{key} = {self.literal(one)}' for key, one in given.items())}]"
        else:
            call = f"({', '.join(f'{key} = {self.argument(one)}' for key, one in given.items())})"
        self.lines.append(f"{results} = {op.op_type}{call};")


def replay(
    anetrain: Any,
    folder: Path,
    ops: Iterable[Any],
    results: Sequence[Any],
    inputs: dict[Any, np.ndarray],
) -> list[np.ndarray]:
    """The values of `results` in fp32, given those of the variables in `inputs`."""
    text, names = Text(folder), [f"out{at}" for at in range(len(results))]
    for op in ops:
        if op.op_type != "const":
            text.add(op)
    for name, one in zip(names, results, strict=True):
        cast = f'cast(x = {one.name}, dtype = string("fp32"))'
        text.lines.append(f"tensor<fp32, {list(one.shape)}> {name} = {cast};")
    # The writer closes its file only when it is dropped.
    del text.weights
    ports = ", ".join(f"{spell(one)} {one.name}" for one in inputs)
    body = f"{{ {' '.join(text.lines)} }} -> ({', '.join(names)});"

    file, given, found = (folder / part for part in ("replay.mil", "given", "found"))
    file.write_text(f"program(1.3) {{ func main<ios18>({ports}) {body} }}")
    save_file({one.name: values for one, values in inputs.items()}, given)
    anetrain("mil", "run", file, "--inputs", given, "--outputs", found, "--device", "cpu")
    values = load_file(found)
    assert sorted(values) == sorted(names)
    return [values[name] for name in names]
