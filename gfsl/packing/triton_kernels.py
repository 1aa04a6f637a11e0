"""GPU kernels for the two operators that bound a large pack: the CSR product and Adam.

They are used only after `gfsl.training.step_runner` has compared them with torch's operators.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from gfsl.packing.sparse import SparseMatrix

_TILE_SIZE = 256  # Output elements per warp of the CSR product.
_ADAM_BLOCK_SIZE = 1024


def multiply_sparse(matrix: SparseMatrix, dense: Tensor) -> Tensor:
    """Map a contiguous `dense` [B, columns, h] to [B, rows, h]."""
    batch_size, _, width = dense.shape
    output = dense.new_empty(batch_size, matrix.row_count, width)
    tile_width = min(max(triton.next_power_of_2(width), 32), 128)
    tile_rows = _TILE_SIZE // tile_width
    row_tiles, values = triton.cdiv(matrix.row_count, tile_rows), matrix.values.contiguous()
    _multiply_sparse[(batch_size * row_tiles, triton.cdiv(width, tile_width))](
        matrix.offsets.contiguous(), matrix.columns.contiguous(), values, dense, output,
        matrix.row_count, matrix.column_count, row_tiles,
        values.shape[-1] if values.ndim == 2 else 0, width,
        TILE_ROWS=tile_rows, TILE_WIDTH=tile_width, num_warps=1,
    )  # fmt: skip
    return output


def update_adam(
    state: Sequence[Sequence[Tensor]],
    step: Tensor,
    rates: Tensor,
    decays: Tensor,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """`state` lists the weights, gradients, first moments and second moments, all [P, ...]."""
    step_sizes = rates / -(step * math.log(betas[0])).expm1()  # The divisor is 1 − β₁ ** step.
    correction = (-(step * math.log(betas[1])).expm1()).rsqrt()
    for tensors in zip(*state, strict=True):
        size = tensors[0].numel() // len(rates)
        block_count = triton.cdiv(size, _ADAM_BLOCK_SIZE)
        _update_adam[(len(rates) * block_count,)](
            *tensors, step_sizes, decays.contiguous(), correction, size, block_count,
            BETA1=betas[0], BETA2=betas[1], EPSILON=epsilon, BLOCK_SIZE=_ADAM_BLOCK_SIZE,
        )  # fmt: skip


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["row_count", "column_count", "row_tiles", "value_stride"],
    do_not_specialize_on_alignment=["offsets", "columns", "values"],
)
def _multiply_sparse(  # type: ignore[no-untyped-def]
    offsets, columns, values, dense, output, row_count, column_count, row_tiles, value_stride,
    width, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    batch = (tl.program_id(0) // row_tiles).to(tl.int64)
    rows = tl.program_id(0) % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    features = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    row_mask, feature_mask = rows < row_count, features < width
    starts = tl.load(offsets + rows, row_mask, 0)
    lengths = tl.load(offsets + rows + 1, row_mask, 0) - starts
    total = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    for position in range(0, tl.max(lengths), 4):
        for lane in tl.static_range(4):  # Unrolled, so that four loads are in flight.
            entries, entry_mask = starts + position + lane, position + lane < lengths
            sources = batch * column_count + tl.load(columns + entries, entry_mask, 0)
            factors = tl.load(values + batch * value_stride + entries, entry_mask, 0.0)
            terms = tl.load(dense + sources * width + features, entry_mask & feature_mask, 0.0)
            total += factors * terms
    tl.store(output + (batch * row_count + rows) * width + features, total, row_mask & feature_mask)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["block_count"], do_not_specialize_on_alignment=["decays"]
)
def _update_adam(  # type: ignore[no-untyped-def]
    weights, gradients, first_moments, second_moments, step_sizes, decays, correction, size,
    block_count, BETA1: tl.constexpr, BETA2: tl.constexpr, EPSILON: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    run = (tl.program_id(0) // block_count).to(tl.int64)
    positions = tl.program_id(0) % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, indices = positions < size, run * size + positions
    weight = tl.load(weights + indices, mask)
    gradient = tl.load(gradients + indices, mask) + tl.load(decays + run) * weight
    first = BETA1 * tl.load(first_moments + indices, mask) + (1 - BETA1) * gradient
    second = BETA2 * tl.load(second_moments + indices, mask) + (1 - BETA2) * gradient * gradient
    denominator = tl.sqrt(second) * tl.load(correction) + EPSILON
    tl.store(weights + indices, weight - tl.load(step_sizes + run) * first / denominator, mask)
    tl.store(first_moments + indices, first, mask)
    tl.store(second_moments + indices, second, mask)
