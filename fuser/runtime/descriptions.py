"""`program.launches(...)`: each launch in the CUDA driver's terms. docs/shipping.md lists them."""

from __future__ import annotations

import ctypes
import itertools
from dataclasses import dataclass
from typing import Any

from fuser.codegen.interface import Integer, Parameter, Pointer, Scalar, TensorMap, Workspace
from fuser.runtime.kernel import Kernel
from fuser.runtime.launch import Launch
from fuser.scheduler.plan import Plan

_C_TYPES = {ctypes.c_int32: "int32", ctypes.c_int64: "int64", ctypes.c_float: "float32"}


@dataclass(frozen=True)
class Description:
    """All but `kernel` can be written as JSON."""

    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: int
    shared_bytes: int
    parameters: tuple[dict[str, Any], ...]
    workspace: dict[str, int]  # the bytes of each buffer that it uses, besides inputs and outputs
    zeroed: tuple[dict[str, Any], ...]  # the memory that must be cleared before it


def described(launch: Launch, plan: Plan, place: int) -> Description:
    return _Describer(launch, plan, place).description()


class _Describer:
    def __init__(self, launch: Launch, plan: Plan, place: int) -> None:
        self.launch, self.plan, self.place = launch, plan, place
        self.workspace: dict[str, int] = {}
        self.zeroed: list[dict[str, Any]] = []

    def description(self) -> Description:
        launch, lowered = self.launch, self.launch.lowered
        parameters = tuple(map(self._parameter, lowered.parameters, itertools.count()))
        for number in lowered.cleared:
            self.zeroed.append(self._address(number) | {"bytes": launch.bytes_of(number)})
        return Description(
            launch.kernel,
            launch.grid,
            (lowered.threads, 1, 1),
            lowered.cluster,
            lowered.shared_bytes,
            parameters,
            self.workspace,
            tuple(self.zeroed),
        )

    def _parameter(self, parameter: Parameter, place: int) -> dict[str, Any]:
        launch = self.launch
        match parameter:
            case Pointer():
                return {"kind": "pointer", **self._address(parameter.argument)}
            case Integer():
                cell = launch.number(parameter)
                return {"kind": _C_TYPES[type(cell)], "value": cell.value}
            case Scalar():
                number = launch.step.arguments[parameter.argument].buffer
                return {"kind": _C_TYPES[type(launch.number(parameter))], "input": number}
            case Workspace():
                own_name = f"workspace {self.place}.{place}"
                size = self.workspace[own_name] = max(parameter.size.evaluate(launch.values), 4)
                address = {"buffer": own_name, "offset": 0}
                self.zeroed += [address | {"bytes": size}] if parameter.zeroed else []
                return {"kind": "pointer", **address}
        return {"kind": "tensor_map", **self._tensor_map(parameter)}

    def _tensor_map(self, parameter: TensorMap) -> dict[str, Any]:
        extents, strides = self.launch.geometry(parameter) or ([], [])
        offset = parameter.offset.evaluate(self.launch.values)
        return self._address(parameter.argument, offset) | {
            "element": parameter.element,
            "extents": extents,
            "strides": strides,
            "box": list(parameter.box),
            "swizzle": parameter.swizzle,
        }

    def _address(self, number: int, offset: int = 0) -> dict[str, Any]:
        plan, argument = self.plan, self.launch.step.arguments[number]
        if argument.buffer < plan.inputs:
            name = f"input {argument.buffer}"
        elif argument.buffer in plan.results:
            name = f"output {plan.results.index(argument.buffer)}"
        else:
            name = f"scratch {argument.buffer - plan.inputs}"
            self.workspace[name] = plan.buffers[argument.buffer - plan.inputs].bytes
        return {"buffer": name, "offset": argument.offset + offset}
