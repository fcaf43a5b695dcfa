"""Refusing the models whose attention no keyword describes."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from types import ModuleType
from typing import Any, NoReturn

from transformers import PreTrainedModel

from fuser.errors import InputError

_USE_EAGER = (
    'Load this one with attn_implementation="eager", and use torch.compile(model, backend="fuser").'
)
_KNOWN_ATTRIBUTES = {"training", "num_key_value_groups", "head_dim"}


def check_models_as_they_load() -> None:
    """transformers tells an implementation nothing of a model until it runs, which can be too late.

    Every model and submodel asks this method for its implementation, before it builds its layers.
    """
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_check(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen == "fuser":
            for name in {base.__module__ for base in type(model).__mro__} & sys.modules.keys():
                _check_source_file(sys.modules[name])
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_check


def check_calls_the_interface(config: object) -> None:
    """Such a model would run without fuser, and say nothing."""
    models = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    is_built_in = models and models.__name__.startswith("transformers.")
    if is_built_in and not hasattr(models, "ALL_ATTENTION_FUNCTIONS"):
        _refuse_own_attention(config)


def _refuse_own_attention(config: object, *arguments: Any, **options: Any) -> NoReturn:
    raise InputError(
        f"Models of {type(config).__name__} compute attention themselves. {_USE_EAGER}"
    )


def _check_source_file(file: ModuleType) -> None:
    for name, value in vars(file).items():
        if name.endswith("_ATTENTION_CLASSES"):  # a layer class for each implementation
            value.setdefault("fuser", _refuse_own_attention)
        elif name.endswith("eager_attention_forward") and (unknown := _unknown_attributes(value)):
            raise InputError(
                f"{file.__name__}.{name} reads `{min(unknown)}` from its layer, and fuser does not "
                f"know what that does. {_USE_EAGER}"
            )


@functools.cache
def _unknown_attributes(eager_attention: Any) -> set[str]:
    """What the function takes from its first argument, the layer, and we are never passed."""
    try:
        source = inspect.getsource(eager_attention)
        file = inspect.getsource(sys.modules[eager_attention.__module__])
    except (OSError, TypeError):  # it has no source
        return set()
    layer = next(iter(inspect.signature(eager_attention).parameters))
    read = set(re.findall(rf"(?:\b{layer}\.|attr\({layer}, ['\"])(\w+)", source))
    passed = {"sinks"} if "s_aux=self.sinks" in file else set()
    return read - _KNOWN_ATTRIBUTES - passed
