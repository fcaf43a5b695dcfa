"""The form in which a model's mask reaches the kernel, however the model is run."""

import copy
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")
adapter = pytest.importorskip("fuser.frontend.transformers.forward")
tiny_models = pytest.importorskip("tiny_models")

CONFIG = transformers.LlamaConfig(
    vocab_size=100,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
)
TOKENS = torch.arange(3, 21).view(2, 9)
LEFT_PADDING = (TOKENS > 6).long()


@pytest.fixture
def forms():
    """For each call of the kernel, "causal", "rule", or the type of its mask."""
    seen = []

    def kernel(q, k, v, mask, dropout_p, is_causal, **options):
        stored = "causal" if is_causal else getattr(mask, "dtype", None)
        seen.append(stored if options["mask_mod"] is None else "rule")
        return tiny_models.formula(q, k, v, mask, dropout_p, is_causal, **options)

    torch._dynamo.reset()
    with mock.patch.object(adapter, "attention", kernel):
        yield seen


def llamas():
    return [tiny_models.built(transformers.LlamaForCausalLM, CONFIG, x) for x in ("fuser", "eager")]


def causal_masks():
    """Ours and eager's."""
    make = transformers.AttentionMaskInterface()
    return [make[x](batch_size=2, q_length=5, kv_length=5) for x in ("fuser", "eager")]


def test_a_plain_causal_model_stores_no_mask(forms):
    model, _ = llamas()
    masks = []
    model.model.layers[1].register_forward_hook(
        lambda layer, args, kwargs, out: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model.generate(TOKENS, attention_mask=torch.ones_like(TOKENS), max_new_tokens=2)
    assert forms == ["causal", "causal", None, None]
    assert [(mask.visible, mask.stored) for mask in masks] == [(None, None)] * 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_is_a_rule_for_the_prompt_and_a_row_of_booleans_after_it(forms, cache):
    options = {"max_new_tokens": 2, "cache_implementation": cache}
    llamas()[0].generate(TOKENS, attention_mask=LEFT_PADDING, **options)
    assert forms == ["rule"] * 2 + [torch.bool] * 2


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: mask[:, :, 1:, :3],
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: torch.add(torch.ones(5), other=mask),
        lambda mask: mask.to(torch.float64),
        lambda mask: mask == 0,
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: copy.deepcopy(mask) + 0,
    ],
)
def test_a_model_that_reads_the_mask_finds_eagers(read):
    torch.testing.assert_close(*map(read, causal_masks()), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_writing_to_the_mask_makes_the_kernel_read_it(forms, mode):
    x, layer = torch.randn(2, 1, 5, 8), torch.nn.Identity()
    with mode():
        mask, eagers = causal_masks()
        first_row = mask.to("cpu", non_blocking=True).contiguous()[:, :, 0]
        adapter.attention_forward(layer, x, x, x, mask)
        first_row.zero_()
        eagers[:, :, 0] = 0
        out, _ = adapter.attention_forward(layer, x, x, x, mask)
    assert forms == ["causal", torch.float32]
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, eagers)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_a_mask_stays_unstored_on_its_way_to_another_device():
    moved = causal_masks()[0].to("meta")
    assert (moved.device.type, moved.visible, moved.stored) == ("meta", None, None)


@pytest.mark.parametrize("padding", [None, LEFT_PADDING], ids=["plain", "padded"])
@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiling_breaks_no_graph(forms, part, padding):
    model, eager = llamas()
    for module in [model] if part == "model" else model.model.layers:
        module.compile(backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        logits = [m(TOKENS, padding, use_cache=False).logits for m in (model, eager)]
    torch.testing.assert_close(*logits)
    if padding is None and part == "layers":  # or else transformers looks for packed sequences
        assert forms == ["causal"] * 2
    assert torch.float32 not in forms


def test_a_static_cache_decodes_under_compilation(forms):
    model, eager = llamas()
    model.compile(backend="eager", fullgraph=True)
    options = {"attention_mask": LEFT_PADDING, "max_new_tokens": 2}
    tokens = [m.generate(TOKENS, cache_implementation="static", **options) for m in (model, eager)]
    assert torch.equal(*tokens)
    assert set(forms) == {"rule", torch.bool}


def test_a_model_can_be_exported(forms):
    model, eager = llamas()
    inputs = {"input_ids": TOKENS, "attention_mask": LEFT_PADDING, "use_cache": False}
    exported = torch.export.export(model, (), inputs).module()
    torch.testing.assert_close(exported(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_layers_get_the_gradients_of_eager(forms, use_reentrant):
    gradients = []
    for model in llamas():
        model.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert forms == ["causal"] * 4
