"""Unique and readable names for the parts of a program, and the roles of operands."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from tracetune.ir.graph import nodes
from tracetune.ir.graph.nodes import Binding, Block, Body, Constant, Function, Module, Value, Var
from tracetune.ir.graph.operands import operands
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.naming import UniqueNames
from tracetune.ir.passes.kinds import module_pass
from tracetune.ir.passes.layouts.inference import MATMULS, Layouts, infer_layouts
from tracetune.ir.script.printer import show
from tracetune.ir.script.weights import Script

Part: TypeAlias = Var | Constant | nodes.Tuple | Block

_LINEAR = ("conv", "conv_integer", "conv_transpose", *MATMULS)
# Operands that are not listed are inputs, or weights if they are constant.
_ROLES = {
    **dict.fromkeys(["conv", "conv_integer", "conv_transpose"], ("input", "weight")),
    **dict.fromkeys(["layer_norm", "rms_norm", "group_norm"], ("input", "scale", "bias")),
    **dict.fromkeys(["gather", "gather_elements", "gather_nd"], ("", "indices")),
    **dict.fromkeys(["scatter_elements", "scatter_nd"], ("input", "indices", "updates")),
    **dict.fromkeys(["quantize", "dequantize"], ("", "scale", "zero_point")),
    "batch_norm": ("input", "scale", "bias", "mean", "variance"),
    "where": ("condition",),
    "clip": ("input", "low", "high"),
}
# What the builder calls a variable that nobody named.
_NAMELESS = ("", "v", "_")


@dataclass(frozen=True)
class Label:
    """`roles` has one entry for each operand of a call. `users` of a constant are in program order."""

    name: str
    kind: str
    roles: tuple[str, ...] = ()
    users: tuple[str, ...] = ()

    @property
    def first_user(self) -> str | None:
        return self.users[0] if self.users else None


class Names(Mapping[Part, Label]):
    """The label of every variable, constant, tuple and block of a module. A name works as a key too.

    A part keeps the name that it has from its source, numbered if need be. Others are named after
    what they do, or after their first user.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._labels: dict[Part, Label] = {}
        self._users: dict[Constant, dict[str, None]] = {}
        self._weights: set[Value] = set()
        self._linear: set[Value] = set()
        # Users pass the parameters of main by name, so those are served first.
        functions = sorted(module.functions.items(), key=lambda entry: entry[0] != "main")
        self._taken = UniqueNames()
        for name, function in functions:
            self._function(function, name, prefix="" if name == "main" else f"{name}.")
        for constant, users in self._users.items():
            self._labels[constant] = replace(self._labels[constant], users=tuple(users))
        self._by_name = {label.name: part for part, label in self._labels.items()}

    def __getitem__(self, part: Part | str) -> Label:
        return self._labels[self._by_name[part] if isinstance(part, str) else part]

    def __iter__(self) -> Iterator[Part]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def part(self, name: str) -> Part:
        return self._by_name[name]

    def _name(self, part: Part, wish: str, kind: str, roles: tuple[str, ...] = ()) -> str:
        if part not in self._labels:
            self._labels[part] = Label(self._taken.fresh(wish), kind, roles)
        return self._labels[part].name

    def _function(self, function: Function, name: str, prefix: str) -> None:
        for param in function.params:
            self._name(param, prefix + param.name, "parameter")
        self._body(function.body, name)

    def _body(self, body: Body, owner: str) -> None:
        for block in body.blocks:
            self._name(block, block.name or f"{owner}.{'dataflow' if block.dataflow else 'block'}", "block")
            for binding in block.bindings:
                self._binding(binding)
        self._operand(body.result, owner, "result")

    def _binding(self, binding: Binding) -> None:
        var, value = binding.var, binding.value
        parts, kind = operands(value), _kind(value)
        wish = var.name if var.name not in _NAMELESS else kind
        if isinstance(value, nodes.TupleItem) and var.name in _NAMELESS and value.source in self._labels:
            wish = f"{self._labels[value.source].name}.{value.index}"
        roles = tuple(self._roles(value))
        name = self._name(var, wish, kind, roles)
        for operand, role in zip(parts, roles, strict=True):
            self._operand(operand, name, role)
        if isinstance(value, Constant):
            self._operand(value, name, "value")
        if isinstance(value, Function):
            self._function(value, name, prefix=f"{name}.")
        if isinstance(value, nodes.If):
            self._body(value.then, f"{name}.then")
            self._body(value.otherwise, f"{name}.else")
        if parts and all(map(self._is_weight, parts)):
            self._weights.add(var)
        if kind in _LINEAR:
            self._linear.add(var)

    def _operand(self, value: Value, user: str, role: str) -> None:
        if isinstance(value, Constant):
            self._name(value, value.name or f"{user}.{role}", "constant")
            self._users.setdefault(value, {})[user] = None
        elif isinstance(value, nodes.Tuple) and value not in self._labels:
            self._name(value, f"{user}.{role}", "tuple")
            for position, part in enumerate(value.fields):
                self._operand(part, user, f"{role}.{position}")

    def _is_weight(self, value: Value) -> bool:
        return isinstance(value, Constant) or value in self._weights

    def _roles(self, value: Value) -> Iterator[str]:
        parts = operands(value)
        known: tuple[str, ...] = ()
        match value:
            case nodes.OpCall(op) if op.name == "add" and not self._linear.isdisjoint(parts):
                known = tuple("bias" if self._is_weight(part) else "" for part in parts)
            case nodes.OpCall(op):
                known = _ROLES.get(op.name, ())
            case nodes.KernelCall(kernel):
                known = tuple(
                    "" if re.match(r"x\d", buffer.name) else buffer.name for buffer in kernel.inputs
                )
            case nodes.Call(nodes.GlobalRef(name)) if name in self._module.functions:
                known = ("callee", *(param.name for param in self._module.functions[name].params))
            case nodes.Call() | nodes.Closure():
                known = ("callee",)
            case nodes.If():
                known = ("condition",)
        for position, part in enumerate(parts):
            role = known[position] if position < len(known) else ""
            yield role or ("weight" if self._is_weight(part) else "input")


def _kind(value: Value) -> str:
    match value:
        case nodes.OpCall(op):
            return op.name
        case nodes.KernelCall(kernel):
            return kernel.name
        case nodes.Call(nodes.GlobalRef(name) | Var(name)) | nodes.ExternCall(name):
            return name
        case Var():
            return "alias"
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", type(value).__name__).lower()


class _Renamer(Mutator):
    def __init__(self, names: Names) -> None:
        super().__init__()
        self._names = names
        self._constants: dict[Constant, Constant] = {}

    def block(self, block: Block) -> None:
        super().block(replace(block, name=self._names[block].name))

    def value(self, value: Value) -> Value:
        if not isinstance(value, Constant) or value.name == self._names[value].name:
            return super().value(value)
        return self._constants.setdefault(value, Constant(value.data, self._names[value].name))

    def binding(self, binding: Binding) -> None:
        var, name = binding.var, self._names[binding.var].name
        if name != var.name:
            self.replaced[var] = var = Var(name, var.type)
        self.builder.bind(var, self.value(binding.value))


@module_pass
def assign_names(module: Module) -> Module:
    """Writes the names of `Names` into the program, where errors, profiles and tasks find them."""
    return _Renamer(Names(module)).module(module)


def annotate(module: Module, layouts: Layouts | None = None) -> Script:
    """The script of `module`, with each tensor's name and layout and each call's roles as comments."""
    names, layouts = Names(module), infer_layouts(module) if layouts is None else layouts
    comments: dict[Value, str] = {}
    for part, label in names.items():
        if isinstance(part, (Var, Constant)):
            notes = [label.name, f"[{layouts[part]}]"] if part in layouts else [label.name]
            if label.roles:
                notes.append(f"of ({', '.join(label.roles)})")
            if len(label.users) > 1:
                notes.append(f"shared, first used by {label.first_user}")
            comments[part] = " ".join(notes)
    return show(module, comments)
