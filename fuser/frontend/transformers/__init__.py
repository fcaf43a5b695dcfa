"""Importing this lets Hugging Face models take attn_implementation="fuser".

A model means what it computes with attn_implementation="eager". `masks` gives it eager's masks,
`forward` computes what eager's attention function does, and `models` refuses those that differ.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from fuser.frontend.transformers.forward import attention_forward
from fuser.frontend.transformers.masks import make_mask
from fuser.frontend.transformers.models import check_models_as_they_load

AttentionInterface.register("fuser", attention_forward)
AttentionMaskInterface.register("fuser", make_mask)
check_models_as_they_load()
