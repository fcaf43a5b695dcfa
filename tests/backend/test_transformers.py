import copy
import sys

import pytest
import support
import torch
from compiling import assert_as_close_as_eager

import fuser

transformers = pytest.importorskip("transformers")
pytest.importorskip("fuser.frontend.transformers")
attention_forward = transformers.AttentionInterface()["fuser"]
LAYER = torch.nn.Identity().eval()

SMALL = {"vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08}
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    **SMALL,
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2, **SMALL),
    "llama": transformers.LlamaConfig(**DECODER),
    "gemma2": transformers.Gemma2Config(
        head_dim=32, sliding_window=4, attn_logit_softcapping=1.0, **DECODER
    ),
}


def built(config, implementation):
    model = transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float16
    )
    return model.to(support.device_for()).eval()


def with_references(model):
    """The model, then the same with eager attention, in 16 bits and in 32."""
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return model, eager, copy.deepcopy(eager).float()


def padded_batch():
    tokens = torch.randint(3, 100, (2, 9), device=support.device_for())
    mask = torch.ones_like(tokens)
    mask[0, :4] = 0
    return tokens, mask


@pytest.mark.parametrize("name", ["gpt2", "llama"] if support.HAS_GPU else ["llama"])
def test_generating_from_a_padded_batch_gives_the_logits_of_eager(name):
    model, eager, exact = with_references(built(CONFIGS[name], "fuser"))
    tokens, mask = padded_batch()
    with fuser.record() as launched:
        generated = model.generate(
            tokens,
            attention_mask=mask,
            min_new_tokens=3,
            max_new_tokens=3,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    assert len(launched) == 3 * 2  # steps times layers

    # The references follow our tokens: random weights leave near ties.
    mask = torch.nn.functional.pad(mask, (0, 2), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    with torch.no_grad():
        logits = [m(generated.sequences[:, :-1], **inputs).logits[:, -3:] for m in (eager, exact)]
    assert_as_close_as_eager(torch.stack(generated.logits, 1).half(), *logits)


def test_a_soft_cap_and_a_sliding_window_reach_the_kernel():
    tokens, mask = padded_batch()
    with torch.no_grad():
        models = with_references(built(CONFIGS["gemma2"], "fuser"))
        assert_as_close_as_eager(*(m(tokens, mask).logits for m in models))


def test_packed_sequences_in_a_window_with_heads_of_512_store_no_mask():
    sizes = DECODER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma2Config(head_dim=512, sliding_window=4, **sizes)
    models, (tokens, _), masks = with_references(built(config, "fuser")), padded_batch(), []
    models[0].model.layers[0].register_forward_hook(
        lambda layer, args, kwargs, out: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]] * 2, device=tokens.device)
    with torch.no_grad():
        logits = (m(tokens, position_ids=positions, use_cache=False).logits for m in models)
        assert_as_close_as_eager(*logits)
    assert callable(masks[0].visible) and masks[0].stored is None


def test_a_position_bias_joins_the_mask():
    q, k, v, bias = (support.random(1, 2, 8, size) for size in (16, 16, 16, 8))
    visible = torch.ones(8, 8, dtype=torch.bool, device=q.device).tril()
    out, _ = attention_forward(LAYER, q, k, v, visible, position_bias=bias)
    s = (q.float() @ k.float().mT / 4 + bias).masked_fill(~visible, -torch.inf)
    expected = (s.softmax(-1) @ v.float()).transpose(1, 2)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)


def test_each_query_may_have_a_sink_of_its_own():
    q, k, v, sinks = (support.random(1, 2, 8, size) for size in (16, 16, 16, 1))
    out, _ = attention_forward(LAYER, q, k, v, None, sinks=sinks)
    p = torch.cat([q.float() @ k.float().mT / 4, sinks], -1).softmax(-1)[..., :-1]
    torch.testing.assert_close(out.float(), (p @ v.float()).transpose(1, 2), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_indices_choose_the_keys_of_each_query(dtype):
    """All scores are equal. The last query has no key, so as in eager it takes them all."""
    v = torch.tensor([2, 4, 8, 18], dtype=dtype, device=support.device_for()).view(1, 1, 4, 1)
    q, k = v.new_zeros(1, 1, 3, 16), v.new_zeros(1, 1, 4, 16)
    indices = torch.tensor([[[0, 2], [3, -1], [-1, 4]]], dtype=torch.int32, device=v.device)
    out, _ = attention_forward(LAYER, q, k, v.expand_as(k), None, indices=indices)
    assert out[0, :, 0, 0].tolist() == [5, 18, 8]


def test_without_a_mask_nothing_is_hidden_and_outside_training_nothing_is_dropped():
    q, k, v = support.random(3, 1, 2, 8, 16)
    out, _ = attention_forward(LAYER, q, k, v, None, dropout=0.5, is_causal=True)
    support.assert_exact(out, fuser.attention(q, k, v).transpose(1, 2))


def test_a_decoder_whose_layers_do_not_say_that_they_are_causal_is():
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.15}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.PegasusXConfig(
        vocab_size=100, encoder_layers=1, decoder_layers=1, block_size=4, **sizes, **heads
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        config, attn_implementation="fuser", dtype=torch.float16
    )
    tokens, mask = padded_batch()
    with torch.no_grad(), fuser.record() as launched:
        models = with_references(model.to(tokens.device).eval())
        assert_as_close_as_eager(*(m(tokens, mask, tokens[:, :6]).logits for m in models))
    assert len(launched) == 2  # its own tokens, and the encoder's


@pytest.mark.skipif(support.HAS_GPU, reason="GPU machines are tested with random weights")
def test_distilgpt2_gives_the_logits_of_eager():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="fuser", dtype=torch.float16
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokens = tokenizer("The Eiffel Tower is in the city of", return_tensors="pt").input_ids
    with torch.no_grad(), fuser.record() as launched:
        ours = model(tokens).logits
        model.set_attn_implementation("eager")
        assert_as_close_as_eager(ours, model(tokens).logits, model.float()(tokens).logits)
    assert len(launched) == model.config.n_layer


def test_asking_for_the_weights_is_refused():
    with pytest.raises(fuser.InputError, match="stores no attention weights"):
        built(CONFIGS["llama"], "fuser")(padded_batch()[0], output_attentions=True)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(hidden_size=32, n_layer=1, n_head=2, **SMALL)
    with pytest.raises(fuser.InputError, match="BloomConfig compute attention themselves"):
        built(config, "fuser")(*padded_batch()[:1])


def test_a_model_with_a_layer_class_for_each_implementation_is_refused_as_it_loads():
    config = transformers.GitConfig(hidden_size=32, num_attention_heads=2, **SMALL)
    with pytest.raises(fuser.InputError, match="GitConfig compute attention themselves"):
        built(config, "fuser")


def test_an_unknown_keyword_is_refused_unless_it_is_none():
    model, (tokens, mask) = built(CONFIGS["llama"], "fuser"), padded_batch()
    with torch.no_grad():
        model(tokens, mask, head_gates=None, token_type_ids=mask)
        with pytest.raises(fuser.InputError, match="LlamaAttention passes `head_gates`"):
            model(tokens, mask, head_gates=torch.ones(4))


def capped_attention(layer, query, key, value, attention_mask, **options):
    return (query @ key.mT).clamp_max(layer.largest_score).softmax(-1) @ value, None


def test_an_eager_function_that_reads_more_from_its_layer_is_refused(monkeypatch):
    llama = sys.modules[transformers.LlamaModel.__module__]
    monkeypatch.setattr(llama, "eager_attention_forward", capped_attention)
    model = built(CONFIGS["llama"], "eager")
    with pytest.raises(fuser.InputError, match="reads `largest_score` from its layer"):
        model.set_attn_implementation("fuser")


@pytest.mark.gpu
def test_a_static_cache_under_cuda_graphs_gives_the_logits_of_a_dynamic_one():
    """generate compiles the model for a static cache, and passes it the mask from outside."""
    model, (tokens, mask) = built(CONFIGS["llama"], "fuser"), padded_batch()
    static, dynamic = (
        model.generate(
            tokens,
            attention_mask=mask,
            prefix_allowed_tokens_fn=lambda row, so_far: [7],  # random weights leave near ties
            max_new_tokens=5,
            cache_implementation=cache,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        for cache in ("static", "dynamic")
    )
    torch.testing.assert_close(static, dynamic, atol=2e-2, rtol=0)
