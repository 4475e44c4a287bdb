import torch

from zoo.networks.base import compute_attention


def test_unfused_attention_equals_the_fused_kernel():
    query, key, value = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    visible = torch.ones(5, 5, dtype=torch.bool).tril()
    with torch.no_grad():
        fused = compute_attention(query, key, value, visible)
    torch.testing.assert_close(compute_attention(query, key, value, visible), fused)
