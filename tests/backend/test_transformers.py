import copy

import pytest
import support
import torch
from compiling import assert_as_close_as_eager

import fuser

transformers = pytest.importorskip("transformers")
pytest.importorskip("fuser.frontend.transformers")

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


@pytest.mark.parametrize("name", ["gpt2", "llama"])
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
        assert_as_close_as_eager(*(m(tokens, mask).logits[mask.bool()] for m in models))


def test_a_position_bias_joins_the_mask():
    q, k, v, bias = (support.random(1, 2, 8, size) for size in (16, 16, 16, 8))
    visible = torch.ones(8, 8, dtype=torch.bool, device=q.device).tril()
    out, _ = transformers.AttentionInterface()["fuser"](None, q, k, v, visible, position_bias=bias)
    s = (q.float() @ k.float().mT / 4 + bias).masked_fill(~visible, -torch.inf)
    expected = (s.softmax(-1) @ v.float()).transpose(1, 2)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)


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
