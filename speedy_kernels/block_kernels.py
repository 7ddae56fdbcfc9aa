"""Pool, BatchNorm and activation in Triton: two passes forward and two backward.

A map is a table with a row for each of its `count` positions and a column for each channel. A
program takes a tile of ROWS by LANES. Channels are given in `eights`, so that the compiler knows
that rows start on 16 bytes whatever the width. No sum is atomic, so a seed repeats.
"""

from __future__ import annotations

from speedy_kernels.launch import tl


def tl_tile(
    first: tl.tensor, count: tl.tensor, C: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """Rows (ROWS, 1) from `first` on, this program's channels (LANES,), and which pairs exist."""
    row = first + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * LANES + tl.arange(0, LANES)
    return row, c, (row < count) & (c < C)


def tl_pool(
    x: tl.tensor,
    row: tl.tensor,
    c: tl.tensor,
    live: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    C: tl.tensor,
) -> tl.tuple:
    """Each window's maximum and its corner. As in PyTorch, NaN or the first of equals wins."""
    line, col = row // (W // 2), row % (W // 2)  # lines count on through the batch
    window = x + ((line // (H // 2) * H + line % (H // 2) * 2) * W + col * 2) * C + c
    best = tl.load(window, live, 0.0).to(tl.float32)
    winner = tl.zeros_like(best).to(tl.uint8)
    for k in tl.static_range(1, 4):
        value = tl.load(window + (k // 2 * W + k % 2) * C, live, 0.0).to(tl.float32)
        wins = (value > best) | (value != value)
        best, winner = tl.where(wins, value, best), tl.where(wins, k, winner)
    return best, winner


def tl_merge(seen: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Counts, means and sums of squared deviations of several samples -> those of their union.

    Everything is a difference from a nearby value. E[x^2] - E[x]^2 would lose the variance of a
    channel that is far from 0, and give a constant one some.
    """
    total = tl.sum(seen, 0)
    nearby = tl.max(tl.where(seen > 0, mean, -float("inf")), 0)
    centre = nearby + tl.sum(seen * (mean - nearby), 0) / total
    return total, centre, tl.sum(squares + seen * (mean - centre) * (mean - centre), 0)


def tl_store_partial(
    partial: tl.tensor, kind: tl.tensor, c: tl.tensor, C: tl.tensor, values: tl.tensor
) -> None:
    """`partial` is (kinds, C, programs)."""
    tl.store(partial + (kind * C + c) * tl.num_programs(0) + tl.program_id(0), values, c < C)


def tl_normalise(
    value: tl.tensor, norm: tl.tuple, eps: tl.tensor, c: tl.tensor, C: tl.tensor
) -> tl.tuple:
    """The standardised value, BatchNorm's output, and its slope. `norm` is as `_Block` says."""
    mean, variance = tl.load(norm[0] + c, c < C, 0.0), tl.load(norm[1] + c, c < C, 1.0)
    weight, bias = tl.load(norm[2] + c, c < C, 0.0), tl.load(norm[3] + c, c < C, 0.0)
    scale = tl.rsqrt(variance + eps)
    standard = (value - mean) * scale
    return standard, standard * weight + bias, scale * weight


def tl_gate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Each activation is z times a gate. This gives the gate, and its slope."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)  # the normal distribution
        slope = tl.exp(-0.5 * z * z) * 0.3989422804014327  # and its density
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(z)
        slope = gate * (1 - gate)
    else:  # "identity"
        slope = tl.zeros_like(z)
        gate = slope + 1
    return gate, slope


def pool_and_measure(
    x: tl.tensor,  # (B, H, W, C)
    pooled: tl.tensor,  # (count, C), or None for no pool
    mask: tl.tensor,  # the same: each window's winning corner
    partial: tl.tensor,  # (3, C, programs): the count, mean and squares of each program's rows
    count: tl.int32,
    H: tl.int32,
    W: tl.int32,
    eights: tl.int32,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Forward, first pass. Each place in the tile keeps Welford's running mean and squares."""
    C, first = 8 * eights, tl.program_id(0) * ROWS
    seen = tl.zeros((ROWS, 1), tl.float32)
    mean, squares = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    while first < count:
        row, c, live = tl_tile(first, count, C, ROWS, LANES)
        if pooled is not None:
            value, winner = tl_pool(x, row, c, live, H, W, C)
            tl.store(pooled + row * C + c, value, live)
            tl.store(mask + row * C + c, winner, live)
        else:
            value = tl.load(x + row * C + c, live, 0.0).to(tl.float32)
        seen += (row < count).to(tl.float32)
        surprise = tl.where(live, value - mean, 0.0)
        mean += surprise * (1 / tl.maximum(seen, 1.0))
        squares += surprise * (value - mean)
        first += tl.num_programs(0) * ROWS
    merged = tl_merge(tl.broadcast_to(seen, (ROWS, LANES)), mean, squares)
    channels = tl.program_id(1) * LANES + tl.arange(0, LANES)
    for kind in tl.static_range(3):
        tl_store_partial(partial, kind, channels, C, merged[kind])


def finish_statistics(
    partial: tl.tensor,
    statistics: tl.tensor,  # (2, C): the batch's mean and variance
    running_mean: tl.tensor,
    running_var: tl.tensor,
    momentum: tl.tensor,
    programs: tl.int32,
    MOST: tl.constexpr,
) -> None:
    """Between the passes: a program for each channel."""
    c, C, p = tl.program_id(0), tl.num_programs(0), tl.arange(0, MOST)
    place, live = partial + c * programs + p, p < programs
    seen = tl.load(place, live, 0.0)
    means = tl.load(place + C * programs, live, 0.0)
    total, mean, squares = tl_merge(seen, means, tl.load(place + 2 * C * programs, live, 0.0))
    tl.store(statistics + c, mean)
    tl.store(statistics + C + c, squares / total)
    unbiased = squares / (total - 1)
    tl.store(running_mean + c, (1 - momentum) * tl.load(running_mean + c) + momentum * mean)
    tl.store(running_var + c, (1 - momentum) * tl.load(running_var + c) + momentum * unbiased)


def normalise_and_activate(
    x: tl.tensor,
    shortcut: tl.tensor,  # or None
    y: tl.tensor,
    norm: tl.tuple,
    eps: tl.tensor,
    count: tl.int32,
    H: tl.int32,
    W: tl.int32,
    eights: tl.int32,
    POOL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Forward, second pass. In evaluation it is the only one, and so it pools too."""
    C = 8 * eights
    row, c, live = tl_tile(tl.program_id(0) * ROWS, count, C, ROWS, LANES)
    if POOL:
        value = tl_pool(x, row, c, live, H, W, C)[0]
    else:
        value = tl.load(x + row * C + c, live, 0.0).to(tl.float32)
    z = tl_normalise(value, norm, eps, c, C)[1]
    result = z * tl_gate(z, ACTIVATION)[0]
    if shortcut is not None:
        result += tl.load(shortcut + row * C + c, live, 0.0).to(tl.float32)
    tl.store(y + row * C + c, result, live)


def tl_back(
    x: tl.tensor,
    dys: tl.tuple,
    norm: tl.tuple,
    eps: tl.tensor,
    row: tl.tensor,
    c: tl.tensor,
    live: tl.tensor,
    C: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """The gradient at BatchNorm's output. Computing that output again beats storing it."""
    value = tl.load(x + row * C + c, live, 0.0).to(tl.float32)
    standard, z, gain = tl_normalise(value, norm, eps, c, C)
    gate, slope = tl_gate(z, ACTIVATION)
    dy = tl.load(dys[0] + row * C + c, live, 0.0).to(tl.float32)
    if len(dys) == 2:
        dy += tl.load(dys[1] + row * C + c, live, 0.0).to(tl.float32)
    return dy * (gate + z * slope), standard, gain


def sum_gradient(
    x: tl.tensor,  # (count, C), after any pool
    dys: tl.tuple,  # the output's gradient, or the two parts of it
    partial: tl.tensor,  # (2, C, programs): shares of the gradients of the bias and the weight
    norm: tl.tuple,
    eps: tl.tensor,
    count: tl.int32,
    eights: tl.int32,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Backward, first pass."""
    C, first = 8 * eights, tl.program_id(0) * ROWS
    sums, products = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    while first < count:
        row, c, live = tl_tile(first, count, C, ROWS, LANES)
        dz, standard, _ = tl_back(x, dys, norm, eps, row, c, live, C, ACTIVATION)
        sums += dz
        products += dz * standard
        first += tl.num_programs(0) * ROWS
    channels = tl.program_id(1) * LANES + tl.arange(0, LANES)
    tl_store_partial(partial, 0, channels, C, tl.sum(sums, 0))
    tl_store_partial(partial, 1, channels, C, tl.sum(products, 0))


def spread_gradient(
    x: tl.tensor,
    dys: tl.tuple,
    mask: tl.tensor,  # or None for no pool
    dx: tl.tensor,  # (B, H, W, C)
    totals: tl.tensor,  # (2, C): the gradients of the bias and the weight
    norm: tl.tuple,
    eps: tl.tensor,
    count: tl.int32,
    H: tl.int32,
    W: tl.int32,
    eights: tl.int32,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Backward, second pass: through BatchNorm, and then to each window's winner."""
    C = 8 * eights
    row, c, live = tl_tile(tl.program_id(0) * ROWS, count, C, ROWS, LANES)
    dz, standard, gain = tl_back(x, dys, norm, eps, row, c, live, C, ACTIVATION)
    # The batch's mean and deviation take up these two parts of the gradient.
    shift = tl.load(totals + c, c < C, 0.0) / count
    stretch = tl.load(totals + C + c, c < C, 0.0) / count
    grad = (dz - shift - standard * stretch) * gain
    if mask is None:
        tl.store(dx + row * C + c, grad, live)
    else:
        line, left = row // (W // 2), row % (W // 2) * 2
        top = line % (H // 2) * 2
        window = dx + ((line // (H // 2) * H + top) * W + left) * C + c
        winner = tl.load(mask + row * C + c, live, 0)
        for k in tl.static_range(4):
            tl.store(window + (k // 2 * W + k % 2) * C, tl.where(winner == k, grad, 0.0), live)
        # An odd map's last row and column are in no window. Those beside them write their zeros.
        below, beside = live & (top == H - 3), live & (left == W - 3)
        for k in tl.static_range(2):
            tl.store(window + (2 * W + k) * C, 0.0, below)
            tl.store(window + (k * W + 2) * C, 0.0, beside)
        tl.store(window + (2 * W + 2) * C, 0.0, below & beside)
