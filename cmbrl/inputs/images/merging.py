"""SigLIP's image tower with token merging (Bolya et al. 2023), which makes it faster.

After each layer's attention, the most similar pairs of an image's tokens are averaged. A merged
token counts in later attention as much as all of its patches. Each image is merged on its own and
in plain arithmetic, so its features depend neither on its batch nor on the machine.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention


def pooled_with_merging(tower: Any, images: Tensor, merged_per_layer: int) -> Tensor:
    """Compute a `SiglipVisionModel`'s pooled output. With 0 merged, that is the model's own."""
    tokens = tower.embeddings(images, interpolate_pos_encoding=True)
    patches = torch.ones_like(tokens[..., 0])
    for layer in tower.encoder.layers:
        attended, keys = _attention(layer.self_attn, layer.layer_norm1(tokens), patches)
        tokens, patches = _merged(tokens + attended, patches, keys, merged_per_layer)
        tokens = tokens + layer.mlp(layer.layer_norm2(tokens))
    tokens, head = tower.post_layernorm(tokens), tower.head
    probe = head.probe.expand(len(tokens), -1, -1)
    pooled = head.attention(probe, tokens, tokens, key_padding_mask=patches.log())[0][:, 0]
    features: Tensor = pooled + head.mlp(head.layernorm(pooled))
    return features


def _attention(attention: Any, tokens: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
    """Attend in proportion to the tokens' patches. Also return the keys, averaged over heads."""
    queries, keys, values = (
        project(tokens).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    bias = patches.log()[:, None, None].to(queries)
    attended = scaled_dot_product_attention(queries, keys, values, bias)
    return attention.out_proj(attended.transpose(1, 2).flatten(2)), keys.mean(1)


def _merged(tokens: Tensor, patches: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Merge the `count` even tokens that are nearest to an odd one into it (bipartite matching)."""
    keys = normalize(keys, dim=-1)
    similarity, partner = (keys[:, ::2] @ keys[:, 1::2].mT).max(-1)
    order = similarity.argsort(descending=True, stable=True)
    leaving, staying = order[:, :count], order[:, count:]
    sums = torch.cat([tokens * patches[..., None], patches[..., None]], -1)
    even, odd = sums[:, ::2], sums[:, 1::2]
    image = torch.arange(len(tokens), device=tokens.device)[:, None]
    odd = odd.index_put((image, partner[image, leaving]), even[image, leaving], accumulate=True)
    sums = torch.cat([even[image, staying], odd], 1)
    return sums[..., :-1] / sums[..., -1:], sums[..., -1]
