"""Any model of transformers, shrunk, with random weights and inputs."""

import copy
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import torch
import transformers

BATCH, LENGTH, VOCABULARY = 2, 12, 128
MOST_PARAMETERS = 50_000_000
FAMILIES = sorted(
    package.name
    for package in pkgutil.iter_modules(transformers.models.__path__)
    if package.name != "auto"
    and any(Path(package.module_finder.path, package.name).glob("modeling_*.py"))
)
LAYERS = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|[ed][ne]coder_layers|depth)"
# The first pattern that matches a whole name gives the most that its value may be.
WIDTHS = {
    r"\w*(kv_heads|key_value_heads|n_head_kv)": 2,
    r"(\w+_)?(heads|n_head)": 4,
    r"qk_head_dim": 32,
    r"mamba_d_head": 32,
    r"codebook_dim": 64,
    r"mamba_d_ssm": 128,
    r"projection_size|upsample_groups|subsampling_conv_channels|vision_output_dim": 64,
    r"\w*(head_dim|head_size|d_kv|kv_channels)": 16,
    r"rotary_dim": 8,
    r"\w*(intermediate|ffn|mlp|inner|d_ff|feedforward)\w*(?<!layers)": 64,
    r"\w*(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|embedding_dim)": 64,
    r"dim|\w*(lora_rank|projection_dim|output_dim|hidden_size_per_layer_input)": 64,
}
COUNTS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(experts_per_tok\w*|top_k\w*|moe_topk|moe_k)": 2,
    r"\w*experts": 4,
    r"n_groups?|num_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 4,
    r"index_kpool|index_group_size|index_block_size|index_topk_blocks": 2,
    r"num_codebooks": 1,
    r"max_position_embeddings": 2048,
    r"image_size": 224,
    r"mamba_chunk_size|chunk_size": 8,
    r"max_source_positions": 64,
    r"\w*attn_logit_softcapping": 1.0,
}
# For settings whose default of None does not run.
UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 99},
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "prediction_length": 4,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SPECIAL = {
    "bailing_hybrid": {"num_group": 1, "n_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dory": {"initializer_range": 1.0},  # by which it divides its gains
    "dots3_note_text": {"per_layer_config": None},
    "falcon_h1": {"mamba_d_head": 32},
    "granitemoehybrid": HYBRID,
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "mistral4": {"head_dim": 32},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"sliding_window": 4},
    "xmod": {"default_language": "en_XX"},
}


def formula(
    q, k, v, mask, dropout_p, is_causal,
    *, scale, enable_gqa, softcap, sink_logits, mask_mod, return_lse,
):  # fmt: skip
    """fuser.attention as its manual defines it, in any type."""
    assert enable_gqa and dropout_p == 0
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if mask is not None:
        assert mask.is_floating_point() or mask.dtype is torch.bool
        mask = mask.expand_as(s)
        s = s + mask if mask.is_floating_point() else s.where(mask, -torch.inf)
    if mask_mod is not None:
        indices = torch.meshgrid(*[torch.arange(size) for size in s.shape], indexing="ij")
        s = s.where(mask_mod(*indices), -torch.inf)
    if is_causal:
        s = s.where(torch.ones_like(s, dtype=torch.bool).tril(), -torch.inf)
    sinks = torch.tensor(-torch.inf) if sink_logits is None else sink_logits.view(-1, 1, 1)
    s = torch.cat([s, sinks.expand(*s.shape[:-1], 1)], -1)
    out = s.softmax(-1)[..., :-1].nan_to_num(0) @ v
    return (out, s.logsumexp(-1)) if return_lse else out


def model_classes(family):
    """One class for each config: the one that generates, else the one without a head."""
    package = importlib.import_module(f"transformers.models.{family}")
    chosen = {}
    for path in sorted(Path(package.__file__).parent.glob("modeling_*.py")):
        try:
            file = importlib.import_module(f"{package.__name__}.{path.stem}")
        except ImportError:
            continue
        classes = [
            value
            for name, value in vars(file).items()
            if inspect.isclass(value)
            and issubclass(value, transformers.PreTrainedModel)
            and value.__module__ == file.__name__
            and value.forward is not torch.nn.Module.forward
        ]
        for model in sorted(classes, key=_preference):
            chosen.setdefault(model.config_class, model)
    return [model for config, model in chosen.items() if config]


def _preference(model):
    endings = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "Model", "")
    is_decoder_if_asked = hasattr(model.config_class, "is_decoder")
    if is_decoder_if_asked and not model.config_class.is_decoder:
        endings = (endings[0], "Model", *endings[1:])
    name = model.__name__.replace("LMHeadModel", "ForCausalLM")
    return [name.endswith(ending) for ending in endings].index(True), len(name)


def configs(model_class):
    """Ever less shrunk, as no one way of shrinking suits every model."""
    same_heads = {r"\w*key_value_heads": 4, **WIDTHS}
    for limits in (WIDTHS | COUNTS, same_heads | COUNTS, COUNTS):
        for layers in (2, 4, 100):
            yield lambda limits=limits, layers=layers: _shrunk(
                model_class.config_class(), limits, layers
            )


def _shrunk(config, limits, layers):
    values = config.to_dict()
    for name, value in values.items():
        part = getattr(config, name, None) if isinstance(value, dict) else None
        if isinstance(part, transformers.PreTrainedConfig):
            values[name] = _shrunk(part, limits, layers)
        elif type(value) in (int, float):
            values[name] = _limited(name, value, {LAYERS: layers} | limits)
        elif value is None and name in UNSET:
            values[name] = UNSET[name]
    for name in ("out_features", "out_indices", "stage_names"):  # a backbone's, by layer
        values.pop(name, None)
    _keep_each_kind_of_layer(values, getattr(config, "num_hidden_layers", None), layers, limits)
    if rope := values.get("rope_parameters"):
        _fit_rotary_sections(config, rope, values)
    return type(config).from_dict(values | SPECIAL.get(config.model_type, {}))


def _limited(name, value, limits):
    if re.fullmatch(r"\w*token_(id|index)|pad_index", name) and value >= VOCABULARY:
        return 100 + value % 27
    for pattern, most in limits.items():
        if re.fullmatch(pattern, name):
            return min(value, most)
    return value


def _fit_rotary_sections(config, rope, values):
    """Multimodal decoders share a head's frequencies among time, height and width."""
    file = importlib.import_module(type(config).__module__.replace(".configuration", ".modeling"))
    if (
        "mrope_section" in inspect.getsource(file)
        and "rope_theta" in rope
        and values.get("hidden_size") == 64
    ):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs // 4, pairs // 4, pairs - 2 * (pairs // 4)]


def _keep_each_kind_of_layer(values, before, after, limits):
    if not isinstance(before, int) or before <= after:
        return
    lists = [name for name, x in values.items() if isinstance(x, list) and len(x) == before]
    kinds = values.get("layer_types") or values.get("layers_block_type") or [None] * before
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    kept = sorted([*dict.fromkeys([*firsts, *range(before)])][:after])
    for name in lists:
        values[name] = [values[name][layer] for layer in kept]
    if own := values.get("per_layer_config"):
        own = {int(layer): settings for layer, settings in own.items()}
        values["per_layer_config"] = {
            kept.index(layer): {
                name: _limited(name, x, limits) if type(x) is int else x
                for name, x in own[layer].items()
            }
            for layer in own.keys() & kept
        }


def built(model_class, config, implementation):
    """In float32. Default weights would leave attention too flat, or gated off, to matter."""

    def build():
        return model_class._from_config(copy.deepcopy(config), attn_implementation=implementation)

    with torch.device("meta"):
        if sum(weight.numel() for weight in build().parameters()) > MOST_PARAMETERS:
            raise MemoryError("too large")
    torch.manual_seed(0)
    model = build().float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.ndim > 1 and weight.numel():
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight) * 0.2)
    return model


def inputs_for(model):
    """Sets of arguments that may suit the model, the fullest first."""
    names = inspect.signature(model.forward).parameters
    text = {}
    if "input_ids" in names:
        text["input_ids"] = torch.randint(3, 90, (BATCH, LENGTH))
    if "decoder_input_ids" in names:
        text["decoder_input_ids"] = torch.randint(3, 90, (BATCH, LENGTH - 3))
    if "input_ids" in names and hasattr(model, "get_image_features"):
        yield from _with_an_image(model, text, names)
    for other in _other_inputs(model.config, names):
        yield text | other
        if "input_ids" in text:
            yield {name: x for name, x in text.items() if name != "input_ids"} | other
    if text:
        yield text
    if "inputs_embeds" in names:
        yield {"inputs_embeds": torch.randn(BATCH, LENGTH, _setting(model.config))}


def _with_an_image(model, text, names):
    """A row of text with as many placeholders as the model makes features of one image."""
    vision = getattr(model.config, "vision_config", model.config)
    wanted = ["pixel_values", *names.keys() & {"image_grid_thw"}]
    for image in _other_inputs(vision, wanted):
        try:
            features = model.get_image_features(**image).pooler_output
            count = sum(x.numel() // x.shape[-1] for x in features)
            placeholders = torch.full((1, count), model.config.image_token_id)
        except Exception:
            continue
        inputs = {name: tokens[:1] for name, tokens in text.items()}
        before, after = inputs["input_ids"].split(LENGTH // 2, 1)
        tokens = inputs["input_ids"] = torch.cat([before, placeholders, after], 1)
        for name in names.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (tokens == placeholders[0, 0]).long()
        yield inputs | image


def _setting(config, *names, default=64):
    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    for part in (config, *parts):
        for name in names or ("hidden_size",):
            if value := getattr(part, name, None):
                return value[0] if isinstance(value, list | tuple) else value
    return default


def _other_inputs(config, names):
    channels = _setting(config, "num_channels", "in_channels", default=3)
    side = _setting(config, "image_size", default=64)
    patch = _setting(config, "patch_size", default=16)
    first = next(iter(names))
    for grid in ("grid_thw", "image_grid_thw"):
        if grid in names and first != "input_ids":
            frames = _setting(config, "temporal_patch_size", default=1)
            grids = {grid: torch.tensor([[1, 6, 4]])}
            yield {first: torch.randn(24, channels * frames * patch**2), **grids}
            yield {first: torch.randn(24, channels, patch, patch), **grids}
    for name in ("pixel_values", "pixel_values_videos"):
        if name in names and side <= 512:
            yield {name: torch.randn(BATCH if "input_ids" in names else 1, channels, side, side)}
            frames = _setting(config, "num_frames", default=2)
            yield {name: torch.randn(1, frames, channels, side, side)}
    if "input_values" in names:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
    if "input_features" in names:
        bins = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
        bins = _setting(config, *bins, "input_dim", default=80)
        frames = 2 * _setting(config, "max_source_positions", default=32)
        yield {"input_features": torch.randn(BATCH, 64, bins)}
        yield {"input_features": torch.randn(BATCH, bins, frames)}
    if "past_values" in names:
        steps = _setting(config, "context_length")
        yield {"past_values": torch.randn(BATCH, steps, 1)}
        yield {"past_values": torch.randn(BATCH, steps)}
