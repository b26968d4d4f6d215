"""Our MIL, weight files and Core ML packages against coremltools, and public MIL against us."""

import runpy

import numpy as np
import pytest
from coremltools.libmilstoragepython import _BlobStorageWriter
from mil_oracle import infer_package, infer_text


def fixtures(shared):
    found = sorted((shared / "ane/mil-fixtures").glob("*.mil"))
    assert len(found) >= 14
    return found


@pytest.mark.parametrize("chip", ["m1", "m2", "m3", "m4", "m5", "m6"])
def test_every_public_program_passes(anetrain, shared, chip):
    for file in fixtures(shared):
        assert anetrain.json("mil", "check", file, "--chip", chip)[-1]["errors"] == 0


def test_the_oracle_takes_a_program_that_ran_and_no_damaged_copy(shared):
    text = (shared / "ane/mil-fixtures/ffn_bwd.mil").read_text()
    assert infer_text(text) == text.count(";") - 1
    for old, new in [("256]> sig", "255]> sig"), ("sigmoid(", "sigmoidal("), ("x=h1)", "x=1 1)")]:
        with pytest.raises((AssertionError, AttributeError)):
            infer_text(text.replace(old, new))


@pytest.mark.parametrize(
    "options",
    [
        "--ane-form auto",
        "--ane-form plain",
        "--ane-form packed",
        "--lora-rank 4",
        "--qat int8",
        "--model qwen3-0.6b",
        "--model smollm2-135m --lora-rank 8 --batch 1 --seq 1024",
    ],
)
def test_coremltools_accepts_every_program_of_a_plan(anetrain, tmp_path, options):
    model = [] if "--model" in options else ["--model", "tiny"]
    sizes = [] if "--seq" in options else ["--batch", 2, "--seq", 50]
    anetrain("plan", *model, *options.split(), *sizes, "--device", "sim:m1", "--emit", tmp_path)
    files = list(tmp_path.iterdir())
    assert files
    for file in files:
        text = file.read_text()
        assert infer_text(text) == text.count(";") - 1, file.name
        anetrain("mil", "check", file, "--chip", "m1")


@pytest.mark.parametrize(
    ("options", "central", "harsh"),
    [
        ("--model stories110m --batch 8 --seq 256", 5000, 4300),
        ("--model smollm2-135m --lora-rank 8 --batch 1 --seq 1024", 2500, 1900),
        ("--model qwen3-0.6b --lora-rank 8 --batch 4 --seq 512", 1050, 900),
    ],
)
def test_a_separate_cost_model_finds_our_estimate_and_speed(
    anetrain, shared, options, central, harsh
):
    estimate = runpy.run_path(shared / "ane/traffic.py")["estimate"]
    views = estimate(str(anetrain.binary), options.split())
    assert views["central"]["tokens/s"] >= central
    assert views["harsh"]["tokens/s"] >= harsh
    plan = anetrain.json("plan", "--device", "sim:m4", *options.split())[-1]
    assert plan["estimated_ms"] == pytest.approx(views["central"]["ms"])
    assert plan["ane_flop_share"] > 0.95
    assert plan["host_activation_bytes"] == 0


def stored_tensors(spec, main):
    """The values that coremltools read from the weight file, in the order of their offsets."""
    function, ops = spec.mlProgram.functions["main"], {op.name: op for op in main.operations}
    found = {}
    for declared in function.block_specializations[function.opset].operations:
        op = ops[declared.outputs[0].name]
        for key, value in declared.attributes.items():
            if value.HasField("blobFileValue"):
                variable = op.outputs[0] if key == "val" else op.inputs[key]
                found[value.blobFileValue.offset] = variable.val
    return sorted(found.items())


@pytest.mark.parametrize("dtype", ["f16", "int8"])
def test_coremltools_reads_a_package_and_writes_the_same_weight_file(
    anetrain, shared, tmp_path, dtype
):
    package, data = tmp_path / "m.mlpackage", shared / "data"
    model = ["--model", data / "stories260K.bin", "--tokenizer", data / "tok512.bin"]
    sample = ["--data", data / "tinystories-sample.txt", "--seq", 32]
    anetrain("export", *model, *sample, "--format", "coreml", "--dtype", dtype, "--out", package)
    spec, main = infer_package(package)
    kinds = {op.op_type for op in main.operations}
    assert ("constexpr_affine_dequantize" in kinds) == (dtype == "int8")

    writer = _BlobStorageWriter(str(tmp_path / "theirs.bin"))
    for offset, values in stored_tensors(spec, main):
        if values.dtype == np.float16:
            assert writer.write_fp16_data(values.flatten().view(np.uint16)) == offset
        else:
            assert writer.write_int8_data(values.flatten()) == offset
    del writer
    ours = package / "Data/com.apple.CoreML/weights/weight.bin"
    assert ours.read_bytes() == (tmp_path / "theirs.bin").read_bytes()
