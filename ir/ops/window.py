"""The geometry of a window that slides over the spatial axes of an N, C, ... tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.loop.define import compute, require
from tracetune.ir.loop.expr import Buffer, Operand
from tracetune.ir.ops.scalars import load_or
from tracetune.ir.ops.sizes import require_rank
from tracetune.ir.symbolic import Dim


@dataclass(frozen=True)
class Slide:
    """The window's way along one axis of `size` elements."""

    size: Dim
    taps: Dim
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    ceil_mode: bool = False

    @property
    def span(self) -> Dim:
        return (self.taps - 1) * self.dilation + 1

    @property
    def steps(self) -> Dim:
        room = self.before + self.size + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        # A last window may overhang the padding, but may not start beyond the input.
        starts = symbolic.ceil_div(self.before + self.size, self.stride)
        return symbolic.minimum(symbolic.ceil_div(room, self.stride) + 1, starts)

    @property
    def padded_size(self) -> Dim:
        size = self.before + self.size + self.after
        return symbolic.maximum(size, (self.steps - 1) * self.stride + self.span) if self.ceil_mode else size

    def position(self, step: Dim, tap: Dim) -> Dim:
        """The index into the padded axis."""
        return step * self.stride + tap * self.dilation


@dataclass(frozen=True)
class Window:
    slides: tuple[Slide, ...]

    @staticmethod
    def over(
        shape: Sequence[Dim],
        kernel: Sequence[Dim],
        strides: Sequence[int] | None = None,
        pads: Sequence[Dim] | None = None,
        dilations: Sequence[int] | None = None,
        ceil_mode: bool = False,
    ) -> Window:
        """`pads` holds the padding before each spatial axis, and then that after each."""
        require_rank(shape, 3)
        rank = len(shape) - 2
        strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
        if {len(kernel), len(strides), len(dilations)} != {rank} or len(pads) != 2 * rank:
            raise IRError(f"the kernel, strides, dilations and pads must describe {rank} spatial dimensions")
        if any(isinstance(n, int) and n < 1 for n in (*kernel, *strides, *dilations)):
            raise IRError("kernel sizes, strides and dilations must be positive")
        columns = zip(
            shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], [ceil_mode] * rank, strict=True
        )
        return Window(tuple(Slide(*column) for column in columns))

    @property
    def kernel(self) -> tuple[Dim, ...]:
        return tuple(slide.taps for slide in self.slides)

    @property
    def steps(self) -> tuple[Dim, ...]:
        return tuple(slide.steps for slide in self.slides)

    def positions(self, steps: Sequence[Dim], taps: Sequence[Dim]) -> tuple[Dim, ...]:
        return tuple(map(Slide.position, self.slides, steps, taps))

    def unpadded(self, positions: Sequence[Dim]) -> tuple[Dim, ...]:
        return tuple(position - slide.before for position, slide in zip(positions, self.slides, strict=True))

    def require_fit(self) -> None:
        for slide in self.slides:
            require(1, "<=", slide.steps, "the window is larger than the padded input")

    def pad(self, x: Buffer, fill: Operand) -> Buffer:
        """The buffer that `positions` index: `x` itself if there is no padding."""
        self.require_fit()
        if all(slide.before == 0 and slide.padded_size == slide.size for slide in self.slides):
            return x
        shape = (*x.shape[:2], *(slide.padded_size for slide in self.slides))
        return compute(shape, lambda n, c, *at: load_or(x, (n, c, *self.unpadded(at)), fill), "padded")
