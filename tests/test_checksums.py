import pytest
import torch

from sharded_optim.checksums import fingerprint


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("size", [0, 1, 7, 5000])
def test_a_fingerprint_does_not_depend_on_where_the_values_lie(dtype, size):
    memory = (torch.arange(2 * size + 1) % 5).to(dtype)
    for view in (memory[1 : size + 1], memory[1::2], memory[0].expand(size), memory[-1]):
        assert fingerprint(view) == fingerprint(torch.tensor(view.tolist(), dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [4, 1024, 2048])
def test_a_fingerprint_shows_the_same_values_in_other_places(dtype, width):
    identity = torch.eye(width, dtype=dtype)
    swapped = identity[[2, 1, 0, *range(3, width)]]
    matrices = [identity, swapped, identity.flip(0), *identity.chunk(2), *identity.chunk(2, dim=1)]
    assert len(set(map(fingerprint, matrices))) == len(matrices)
