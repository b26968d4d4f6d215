"""A pretrained model's gradients in simulated fp16, against PyTorch's in fp32."""

import statistics

import pytest
from fp16_fidelity import DEVICES, gradient_errors, pytorch_parameters


@pytest.fixture(scope="module")
def expected(shared):
    return pytorch_parameters(shared / "data/tinyshakespeare.txt")


@pytest.mark.parametrize("device", DEVICES)
def test_every_gradient_of_smollm2_holds(anetrain, shared, expected, device):
    errors = gradient_errors(anetrain.binary, shared / "data/tinyshakespeare.txt", device, expected)
    assert max(errors.values()) < 0.14
    assert statistics.median(errors.values()) < 0.02
