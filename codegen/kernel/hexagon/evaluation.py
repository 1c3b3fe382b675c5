"""Expressions on HVX. What it cannot do raises `Unsupported`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import cast

from tracetune.base.dtypes import DType
from tracetune.codegen.kernel import arithmetic, lanes
from tracetune.codegen.kernel.expressions import Analysis, Copy, Evaluation, Point
from tracetune.codegen.kernel.frame import Frame, narrowest
from tracetune.codegen.kernel.hexagon import fixed_point, hvx, memory
from tracetune.codegen.kernel.hexagon.hvx import BYTES, VECTOR_BYTES, WORD_LANES, WORDS, Unsupported
from tracetune.codegen.kernel.memory import Address, stride_of
from tracetune.codegen.llvm.builder import Value, Values, i32
from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Apply, Check, Const, Expr, Index, Load
from tracetune.ir.symbolic import Axis, Dim

_NEVER_OVERFLOW = frozenset({"select", "guard", "min", "max", "and", "or", "xor", *expr.COMPARISONS})
_ON_BYTES = _NEVER_OVERFLOW | {"add", "sub", "not", "cast"}
_ON_WORDS = _ON_BYTES | {"mul", "neg", "abs", "shl", "shr", "bitcast"}
# Bytes from lane to lane, with which 32 lanes lie within one vector.
_STEPS_IN_ONE_LOAD = (2, 3, 4)


class ByteEvaluation(Evaluation):
    """In vectors of 128 bytes."""

    width, operations = VECTOR_BYTES, _ON_BYTES

    def __init__(self, frame: Frame, analysis: Analysis, given: Mapping[Expr, Value] = {}) -> None:
        super().__init__(frame, analysis, given)
        self.fn = frame.fn
        self._loaded: dict[object, Value] = {}
        self._columns: dict[object, list[Value]] = {}
        self._at_start: ByteEvaluation | None = None

    def once(self, node: Expr) -> Value:
        """The value of what stays the same throughout the kernel, computed as the function starts."""
        self._at_start = self._at_start or type(self)(self.frame, self.analysis)
        with self.fn.in_preamble():
            return self._at_start.value(node, Point())

    def varies(self, node: Expr, point: Point) -> bool:
        """Whether it differs from lane to lane."""
        self.analysis.include([node])
        positions = (point.copies[axis].position for axis in self.analysis.axes[node] if axis in point.copies)
        return point.lanes.axis in symbolic.symbols_of(*positions)

    def store(self, targets: Sequence[Load], results: Sequence[Values], points: Sequence[Point]) -> None:
        for target, values in zip(targets, zip(*results, strict=True), strict=False):
            if not points[0].lanes.width:
                super().store([target], [[self._natural(value, target.dtype)] for value in values], points)
                continue
            vectors = [self._stored(value, target.dtype) for value in values]
            if any(self._stride(self._address(target, point), point) != 1 for point in points):
                self._store_interleaved(target, vectors, points)
                continue
            stored = None
            for run in self._runs(target, points):
                ats = [points[n].lanes for n in run]
                address = _lane(self._address(target, points[run[0]]), ats[0].axis)
                parts = [vectors[n] for n in run]
                stored = memory.store(self.frame, address, parts, ats, target.dtype.bytes, stored)

    def _store_interleaved(self, target: Load, vectors: Values, points: Sequence[Point]) -> None:
        raise Unsupported

    def _runs(self, target: Load, points: Sequence[Point]) -> list[list[int]]:
        """The points, by number, in runs whose results fill one register."""
        most, runs = VECTOR_BYTES // self.width // target.dtype.bytes, list[list[int]]()
        offsets = [point.place(self.analysis.offsets[target]) for point in points]
        for n, offset in enumerate(offsets):
            follows = n and points[n - 1].lanes.active == self.width and offset - offsets[n - 1] == self.width
            if follows and len(runs[-1]) < most:
                runs[-1].append(n)
            else:
                runs.append([n])
        return runs

    def _holds(self, dtype: DType) -> bool:
        return not dtype.is_float and dtype.bytes * self.width <= VECTOR_BYTES

    def _stored(self, value: Value, dtype: DType) -> Value:
        if not self._holds(dtype):
            raise Unsupported
        if dtype is DType.BOOL:
            element = f"i{8 * VECTOR_BYTES // self.width}"
            value = self.fn.convert("zext", value, lanes.shaped_like(value, element))
        return lanes.splat(self.fn, value, self.width)

    def _natural(self, value: Value, dtype: DType) -> Value:
        """A scalar in the type that the rest of the generator has for it."""
        return value

    def _extended(self, value: Value, dtype: DType) -> Value:
        """The inverse of `_natural`."""
        return value

    def _compute(self, node: Expr, point: Point) -> Value:
        match node:
            case Apply("lt" | "le" as op, (Index(left) | Const(left), Index(right) | Const(right))) if (
                self.varies(node, point)
            ):
                difference = cast("Dim", left) - cast("Dim", right)
                return self._is_negative(point.place(difference) - int(op == "le"), point)
            case Index() | Check() if self.varies(node, point):
                raise Unsupported
            case Check():
                if node.dtype.bytes < 4 or (point.lanes.predicate and lanes.lanes_of(point.lanes.predicate)):
                    raise Unsupported
            case Const(number, dtype):
                return self._extended(arithmetic.constant(number, dtype), dtype)
        return super()._compute(node, point)

    def _is_negative(self, x: Dim, point: Point) -> Value:
        assert point.lanes.axis is not None
        stride, first = symbolic.linear(x, point.lanes.axis) or (None, 0)
        if not isinstance(stride, int) or not stride:
            raise Unsupported
        if stride < 0:
            opposite = self._is_negative(-x - 1, point)
            return self.fn.binary("xor", opposite, lanes.literal_like(opposite, 1))
        count = symbolic.minimum(symbolic.maximum(symbolic.ceil_div(-first, stride), 0), self.width)
        return lanes.below(
            self.fn, self.fn.resize(self.frame.dim(count, narrowest(count)), "i32"), self.width
        )

    def _operate(self, node: Apply, operands: Values) -> Value:
        dtypes = [operand.dtype for operand in node.operands]
        if not any(map(lanes.lanes_of, operands)):
            scalars = list(map(self._natural, operands, dtypes))
            return self._extended(super()._operate(node, scalars), node.dtype)
        if node.op not in self.operations or not all(map(self._holds, (node.dtype, *dtypes))):
            raise Unsupported
        if node.op in ("select", "guard") and not lanes.lanes_of(operands[0]):
            return self.fn.select(operands[0], *lanes.widened(self.fn, operands[1:]))
        return self._operate_on_vectors(node, operands)

    def _operate_on_vectors(self, node: Apply, operands: Values) -> Value:
        return super()._operate(node, operands)

    def _stride(self, address: Address, point: Point) -> Dim:
        stride = stride_of(address.offset, point.lanes.axis)
        if stride is None or (address.computed is not None and lanes.lanes_of(address.computed)):
            raise Unsupported
        return stride

    def _load(self, node: Load, point: Point) -> Value:
        if not self.varies(node, point) or self._stride(self._address(node, point), point) == 0:
            stored = self._fetch(self._address(node, point), arithmetic.memory_type(node.dtype), point)
            return self._extended(arithmetic.from_memory(self.fn, stored, node.dtype), node.dtype)
        if not self._holds(node.dtype):
            raise Unsupported
        vector = self.bits(node, point)
        return arithmetic.from_memory(self.fn, vector, node.dtype)

    def bits(self, node: Load, point: Point) -> Value:
        """A vector of what a load finds in memory, whatever its type."""
        address, at = self._address(node, point), point.lanes
        stride = self._stride(address, point)
        if stride == 1:
            # Neighbouring copies of narrow elements share one load.
            number = next(
                c.number for c in point.copies.values() if at.axis in symbolic.symbols_of(c.position)
            )
            part = number % (VECTOR_BYTES // self.width // node.dtype.bytes)
            shared = address._replace(offset=address.offset - part * self.width)
            return self._part(self._fetch(shared, WORDS, point), node.dtype, part)
        if stride * node.dtype.bytes not in _STEPS_IN_ONE_LOAD and (found := self._transposed(node, point)):
            return found
        return self._spread(address, stride, point)

    def _part(self, vector: Value, dtype: DType, part: int) -> Value:
        return self.fn.convert("bitcast", vector, BYTES)

    def _spread(self, address: Address, stride: Dim, point: Point) -> Value:
        raise Unsupported

    def _fetch(self, address: Address, type: str, point: Point, lane: int = 0) -> Value:
        address = _lane(address, point.lanes.axis, lane)
        may_stray = point.lanes.predicate is not None or (lane > 0 and point.lanes.active is None)
        if (key := (address, type, may_stray)) not in self._loaded:
            self._loaded[key] = memory.load(self.frame, address, type, may_stray)
        return self._loaded[key]

    def _transposed(self, node: Load, point: Point) -> Value | None:
        """If an unrolled axis is contiguous, its copies are read together, a row for each lane."""
        at, size = point.lanes, node.dtype.bytes
        offset = self.analysis.offsets[node]
        for axis, (number, among, position) in point.copies.items():
            column, length = number % WORD_LANES, min(WORD_LANES, among - number // WORD_LANES * WORD_LANES)
            if among == 1 or node.children or at.axis in symbolic.symbols_of(position):
                continue
            first, own, last = (
                point.at(axis, Copy(number, among, position - column + n)).place(offset)
                for n in (0, column, length - 1)
            )
            if (own - first, last - first) != (column, length - 1):
                continue
            if (key := (node, first, length, at.predicate is None)) not in self._columns:
                address, active = Address(node.buffer, first), at.active or at.width
                rows = [self._fetch(address, WORDS, point, lane) for lane in range(active)]
                rows += [hvx.ZEROS] * (at.width - active)
                self._columns[key] = hvx.transpose(self.fn, rows, size, length)
            vector, part = divmod(column, VECTOR_BYTES // at.width // size)
            return self._part(self._columns[key][vector], node.dtype, part)
        return None


class WordEvaluation(ByteEvaluation):
    """In vectors of 32 words. Narrower integers, scalars included, are kept extended to 32 bits."""

    width, operations = WORD_LANES, _ON_WORDS

    def grouped(self, node: Load, point: Point, group: Axis, size: int) -> Value:
        members = [point.at(group, Copy(n, size, n)) for n in range(size)]
        if node.dtype.bytes * size != 4:
            raise Unsupported
        if not node.children and stride_of(self.analysis.offsets[node], group) == 1:
            address = self._address(node, members[0])
            stride = self._stride(address, point)
            if stride in (0, size):
                return self._fetch(address, WORDS if stride else "i32", point)
        if (key := (*self._key(node, point), group)) not in self._values:
            self._values[key] = self._joined([self.value(node, member) for member in members], node.dtype)
        return self._values[key]

    def _joined(self, parts: Values, dtype: DType) -> Value:
        """Narrow elements side by side in each word."""
        word = i32(0)
        for n, part in enumerate(parts):
            part = self._with("and", part, 2**dtype.bits - 1) if dtype.is_signed else part
            word = self.fn.binary(
                "or", *lanes.widened(self.fn, [word, self._with("shl", part, n * dtype.bits)])
            )
        return word

    def _store_interleaved(self, target: Load, vectors: Values, points: Sequence[Point]) -> None:
        """For rows whose elements take turns in memory: an image's channels, or a dot product's operands."""
        addresses = [self._address(target, point) for point in points]
        count, *others = {self._stride(*pair) for pair in zip(addresses, points, strict=True)}
        if target.children or others or not isinstance(count, int) or not 1 < count * target.dtype.bytes <= 4:
            raise Unsupported
        left = {address.offset: n for n, address in enumerate(addresses)}
        while left:
            first = next(iter(left))
            at, rows = points[left[first]].lanes, [left.pop(first + n, None) for n in range(count)]
            if any(n is None or points[n].lanes != at for n in rows):
                raise Unsupported
            word = self._joined([vectors[n] for n in rows if n is not None], target.dtype)
            address = _lane(Address(target.buffer, first), at.axis)
            memory.store(self.frame, address, [word], [at], count * target.dtype.bytes)

    def _natural(self, value: Value, dtype: DType) -> Value:
        return self.fn.convert("trunc", value, f"i{dtype.bits}") if _is_narrow(dtype) else value

    def _extended(self, value: Value, dtype: DType) -> Value:
        return (
            self.fn.convert("sext" if dtype.is_signed else "zext", value, "i32")
            if _is_narrow(dtype)
            else value
        )

    def _compute(self, node: Expr, point: Point) -> Value:
        is_cast = isinstance(node, Apply) and node.op == "cast" and node.dtype.is_integer
        if is_cast and node.children[0].dtype is DType.FLOAT32 and self.varies(node, point):
            return fixed_point.quantized(self, node, point)
        return super()._compute(node, point)

    def _operate_on_vectors(self, node: Apply, operands: Values) -> Value:
        fn, source = self.fn, node.operands[-1].dtype
        if node.op == "mul":
            for (narrow, value), (_, other) in itertools.permutations(
                zip(node.operands, operands, strict=True)
            ):
                if (
                    isinstance(narrow, Apply)
                    and narrow.op == "cast"
                    and narrow.operands[0].dtype is DType.UINT8
                ):
                    product = hvx.instruction(fn, "vmpyiewuh", hvx.words(fn, other), hvx.words(fn, value))
                    return self._wrapped(product, node.dtype)
        value = arithmetic.operate(fn, node.op, operands, _word_type(source), _word_type(node.dtype))
        fits = node.op in _NEVER_OVERFLOW or source is DType.BOOL
        return value if fits else self._wrapped(value, node.dtype)

    def _wrapped(self, value: Value, dtype: DType) -> Value:
        if not _is_narrow(dtype):
            return value
        if dtype.is_signed:
            return self._with("ashr", self._with("shl", value, 32 - dtype.bits), 32 - dtype.bits)
        return self._with("and", value, 2**dtype.bits - 1)

    def _with(self, op: str, value: Value, number: int) -> Value:
        return self.fn.binary(op, value, lanes.literal_like(value, number))

    def _part(self, vector: Value, dtype: DType, part: int) -> Value:
        return hvx.unpack(self.fn, vector, dtype, part)

    def _spread(self, address: Address, stride: Dim, point: Point) -> Value:
        dtype = address.buffer.dtype
        if (step := stride * dtype.bytes) not in _STEPS_IN_ONE_LOAD:
            return self._part(memory.gather(self.frame, address, point.lanes, dtype.bytes), dtype, 0)
        vector = self._fetch(address, WORDS, point)
        if step == 2:
            vector = self._part(vector, DType.UINT16, 0)
        elif step == 3:
            vector = hvx.spread(self.fn, vector, 3)
        return self._wrapped(vector, DType.UINT8 if dtype is DType.BOOL else dtype)


def _lane(address: Address, axis: Axis | None, lane: int = 0) -> Address:
    return address._replace(offset=symbolic.substitute(address.offset, {axis: lane})) if axis else address


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bytes < 4


def _word_type(dtype: DType) -> DType:
    return (DType.INT32 if dtype.is_signed else DType.UINT32) if _is_narrow(dtype) else dtype
