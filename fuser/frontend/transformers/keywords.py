"""The keywords that reach an attention function and have no effect on its result."""

from __future__ import annotations

from typing import Any

import torch

from fuser.errors import InputError

# For kernels that take no mask. Eager reads none of them, and finds all that they say in its mask.
_IN_THE_MASK = """
    is_causal sliding_window position_ids cache_position seq_idx
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k cu_seqlens max_seqlen
"""
# The rest are for other parts of a model, which hands on to every layer what it does not name.
_OPTIONS = """
    deterministic interpolate_pos_encoding logits_to_keep num_items_in_batch return_dict use_cache
    output_attention_mask output_hidden_states output_router_logits return_shared_kv_states
    use_streaming vision_feature_layer vision_feature_select_strategy vision_aspect_ratio
"""
_STATE = """
    cache past_key_values padding_cache position_embeddings shared_kv_states
    encoder_hidden_states encoder_attention_mask
"""
_TEXT = """
    input_ids inputs_embeds labels shift_labels token_type_ids mm_token_type_ids
    decoder_input_ids decoder_attention_mask
"""
_MEDIA = """
    pixel_values pixel_values_videos pixel_attention_mask pixel_position_ids patch_attention_mask
    grid_thw image_grid_thw video_grid_thw image_grid_hw image_sizes spatial_shapes merge_sizes
    second_per_grid_ts input_features_mask padding_mask
"""
_HARMLESS = frozenset((_IN_THE_MASK + _OPTIONS + _STATE + _TEXT + _MEDIA).split())


def check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in _HARMLESS:
            raise InputError(
                f"{type(module).__name__} passes `{name}` to its attention, and fuser does not "
                f"know what that does. Leave it out if you passed it to the model; otherwise use "
                'attn_implementation="eager".'
            )
