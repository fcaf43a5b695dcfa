"""The emulator rounds as an H100 does. The file has the rows of A, of B, and of A times B'."""

import json
from pathlib import Path

import pytest
import torch
from formats.test_products import precision

import fuser

RECORDED = json.loads(Path(__file__).with_name("recorded_on_h100.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_the_emulator_gives_the_recorded_bits(name):
    a, b, recorded = (
        torch.tensor([list(bytes.fromhex(x)) for x in rows], dtype=torch.uint8).view(
            getattr(torch, dtype)
        )
        for dtype, rows in zip(RECORDED[name]["types"], RECORDED[name]["rows"], strict=True)
    )
    with precision("high"):
        c = fuser.matmul(a.repeat(8, 1), b.repeat(8, 1).T, out_dtype=torch.float32, arch="sm_90a")
    assert torch.equal(c[:6, :8], recorded)
    assert not torch.equal(recorded, (a.double() @ b.double().T).float())
