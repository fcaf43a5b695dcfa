"""Every model of transformers gives eager's result or is refused. A formula stands for the kernel.

By default this tries the families that are known to be unusual, and a seeded sample of the rest.
FUSER_TEST_MODELS=all tries every family, and FUSER_TEST_MODELS=llama,t5 those named.
"""

import copy
import inspect
import os
import random
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fuser

transformers = pytest.importorskip("transformers")
adapter = pytest.importorskip("fuser.frontend.transformers.forward")
tiny_models = pytest.importorskip("tiny_models")

MUST_AGREE = {
    "pegasus_x": "a decoder whose layers say that they are not causal",
    "splinter": "an encoder whose layers do not say",
    "deepseek_v4": "extends its mask",
    "doge": "adds to its mask",
    "gemma4": "slices its mask",
    "gpt_oss": "a sink for each head",
    "inkling2": "a sink for each query",
    "deepseek_v32": "passes the indices of its keys",
    "recurrent_gemma": "reads the rows of padding",
    "t5": "a position bias, and cross attention",
    "qwen2_vl": "a vision tower on packed images",
}
MUST_REFUSE = {
    "bloom": "compute attention themselves",
    "minimax_m3_vl": "passes `block_indices`",
    "nemotron_asr_streaming": "takes its additive attention mask for booleans",
}


def families():
    chosen = os.environ.get("FUSER_TEST_MODELS")
    if chosen:
        return tiny_models.FAMILIES if chosen == "all" else chosen.split(",")
    sample = random.Random(0).sample(tiny_models.FAMILIES, 4)
    unusual = {*MUST_AGREE, *MUST_REFUSE}
    return sorted(unusual.union(sample).intersection(tiny_models.FAMILIES))


def floats_in(outputs):
    if isinstance(outputs, dict):  # BridgeTower returns attention weights unasked
        outputs = [x for name, x in outputs.items() if not name.endswith("attentions")]
    return [x for x in tree_leaves(outputs) if torch.is_tensor(x) and x.is_floating_point()]


def padded(model, inputs, side):
    """The inputs, with a mask that hides one end of each first sequence."""
    masks = {}
    for name, x in inputs.items():
        mask_name = "decoder_attention_mask" if name.startswith("decoder") else "attention_mask"
        if mask_name in inspect.signature(model.forward).parameters and "input" in name:
            mask = masks.setdefault(mask_name, torch.ones(x.shape[:2], dtype=torch.long))
            count = mask.shape[1] // 3
            mask[0, slice(count) if side == "left" else slice(-count, None)] = 0
    if not masks:
        raise NotImplementedError("takes no mask")
    return inputs | masks


def unpadded(model, inputs):
    return floats_in(model(**inputs))


def with_padding(side):
    return lambda model, inputs: unpadded(model, padded(model, inputs, side))


def packed(model, inputs):
    positions = torch.cat([torch.arange(5), torch.arange(tiny_models.LENGTH - 5)])
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise NotImplementedError("takes no positions")
    positions = positions.expand(tiny_models.BATCH, -1)
    return unpadded(model, inputs | {"position_ids": positions, "use_cache": False})


def continued(model, inputs):
    """Several tokens at once, after others that are in the cache."""
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    cache = model(**inputs | {name: inputs[name][:, :3]}, use_cache=True).past_key_values
    return unpadded(model, inputs | {name: inputs[name][:, 3:], "past_key_values": cache})


def generating(cache, side):
    def run(model, inputs):
        inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
        if type(model).generate.__qualname__.endswith("ForCTC.generate"):
            raise NotImplementedError("decodes in one pass")
        if side:
            inputs = padded(model, inputs, side)
        if model.config.is_encoder_decoder:
            inputs["decoder_start_token_id"] = 2
        generated = model.generate(
            **inputs,
            min_new_tokens=3,
            max_new_tokens=3,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return floats_in(generated.logits)

    return run


USES = {
    "unpadded": unpadded,
    "padded on the left": with_padding("left"),
    "padded on the right": with_padding("right"),
    "packed": packed,
    "continued": continued,
    "generating": generating(None, None),
    "generating from padding": generating(None, "left"),
    "static cache": generating("static", None),
    "static cache and padding": generating("static", "left"),
}


def result(use, model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        return use(model, copy.deepcopy(inputs))


def working_example(model_class):
    """A config, its eager model and inputs on which that runs. The LookupError says why not."""
    errors = []
    for make_config in tiny_models.configs(model_class):
        try:
            config = make_config()
            eager = tiny_models.built(model_class, config, "eager")
            for inputs in tiny_models.inputs_for(eager):
                try:
                    result(unpadded, eager, inputs)
                    return config, eager, inputs
                except Exception as error:
                    errors.append(error)
        except Exception as error:
            errors.append(error)
    raise LookupError(repr(errors[0]) if errors else "its inputs cannot be guessed")


def assert_agrees(ours, eagers):
    """Eager has no result, only NaN, where a model hides a whole row with -inf."""
    assert ours.shape == eagers.shape
    has_result = ~eagers.isnan()
    largest = float(eagers.nan_to_num(0, 0, 0).abs().max()) if eagers.numel() else 0
    torch.testing.assert_close(ours[has_result], eagers[has_result], atol=1e-3 * largest, rtol=0)


def outcomes(model_class):
    """What came of each use that works with eager: "agrees", a refusal, or how it differs."""
    try:
        config, eager, inputs = working_example(model_class)
    except LookupError as error:
        yield "loading", f"not built: {error}"
        return
    try:
        model = tiny_models.built(model_class, config, "fuser")
    except fuser.InputError as error:
        yield "loading", f"refused: {error}"
        return
    model.load_state_dict(eager.state_dict())
    for name, use in USES.items():
        try:
            expected = result(use, eager, inputs)
        except Exception:
            continue
        try:
            with mock.patch.object(adapter, "attention", side_effect=tiny_models.formula) as kernel:
                actual = result(use, model, inputs)
            for ours, theirs in zip(actual, expected, strict=True):
                assert_agrees(ours, theirs)
            yield name, "agrees" if kernel.called else "never calls fuser"
        except fuser.InputError as error:
            yield name, f"refused: {error}"
        except Exception as error:
            yield name, f"WRONG: {error!r}"


@pytest.mark.parametrize("family", families())
def test_a_model_gives_the_result_of_eager_or_is_refused(family):
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for model_class in tiny_models.model_classes(family):
            for use, outcome in outcomes(model_class):
                found[model_class.__name__, use] = outcome
                print(f"{family} | {model_class.__name__} | {use} | {outcome}")
    assert {case: outcome for case, outcome in found.items() if "WRONG" in outcome} == {}
    ran = {outcome for outcome in found.values() if not outcome.startswith("not built")}
    if family in MUST_AGREE:
        assert ran - {"never calls fuser"} == {"agrees"}
    elif family in MUST_REFUSE:
        assert any(MUST_REFUSE[family] in outcome for outcome in ran)
    elif not ran:
        pytest.skip("no tiny config of it runs with eager attention")
