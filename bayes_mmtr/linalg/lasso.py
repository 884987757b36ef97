"""The scaled lasso (Sun and Zhang 2012) and the group lasso, each solved to machine precision on a Gram matrix."""

import numpy as np

from bayes_mmtr.linalg.backend import Array, get_namespace, solve_submatrix, while_loop

MAX_ITERATIONS = 2000
KKT_TOLERANCE = 1e-10
GROUP_STEP_TOLERANCE = 1e-7  # of the last step; Newton's method leaves about its square
JITTER = 1e-13  # turns a singular active set into a long step, which the first change of sign truncates
STEP_LENGTHS = np.append(0.5 ** np.arange(15), 0.0)


def compute_sum_of_squares(gram: Array, beta: Array) -> Array:
    """Return ‖y − Xβ‖² from the Gram matrix of [X, y], kept above its own rounding error."""
    squares = gram[-1, -1] - beta @ (2 * gram[:-1, -1] - gram[:-1, :-1] @ beta)
    return get_namespace(squares).maximum(squares, 1e-15 * gram[-1, -1])


def solve_scaled_lasso(
    gram: Array, count: Array, penalties: Array, beta: Array, has_unit_scale: bool
) -> tuple[Array, Array]:
    """Minimise ‖y − Xβ‖² / (2τ) + count · τ/2 + Σ_j penalties_j |β_j| over (β, τ), starting from `beta`.

    `gram` (C + 1, C + 1) is that of [X, y], and τ is 1 if `has_unit_scale`. Each iteration takes coordinate steps on
    the entries that violate optimality, and then moves toward the exact solution for their signs until one would flip.
    """
    xp, XtX, Xty = get_namespace(gram, beta), gram[:-1, :-1], gram[:-1, -1]
    diagonal, index = xp.where(XtX.diagonal() > 0, XtX.diagonal(), 1.0), np.arange(len(beta))
    tolerances = KKT_TOLERANCE * xp.sqrt(diagonal * gram[-1, -1])

    def compute_scale(squares: Array, divisor: Array = count) -> Array:
        return xp.ones(()) if has_unit_scale else xp.sqrt(xp.maximum(squares, 1e-15 * gram[-1, -1]) / divisor)

    def evaluate(beta: Array) -> tuple[Array, Array, Array]:
        """Return the negative gradient (C,) of half the sum of squares, that sum, and which entries are not optimal."""
        scores = Xty - XtX @ beta
        squares = gram[-1, -1] - beta @ (Xty + scores)
        thresholds = penalties * compute_scale(squares)
        violations = xp.abs(scores - thresholds * xp.sign(beta)) - thresholds * (beta == 0)
        return scores, squares, violations > tolerances

    def sweep_coordinates(beta: Array, scores: Array, thresholds: Array, pending: Array) -> Array:
        order = xp.argsort(~pending, stable=True)

        def update(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            step, beta, scores = state
            j = order[step]
            score = scores[j] + diagonal[j] * beta[j]
            updated = xp.sign(score) * xp.maximum(abs(score) - thresholds[j], 0) / diagonal[j]
            return step + 1, xp.where(index == j, updated, beta), scores - XtX[j] * (updated - beta[j])

        pending_count = pending.sum()
        return while_loop(xp, lambda state: state[0] < pending_count, update, (0, beta, scores))[1]

    def step_to_exact_solution(beta: Array) -> Array:
        (scores, squares, _), subgradient = evaluate(beta), penalties * xp.sign(beta)
        is_active = (beta != 0) | ((penalties == 0) & (XtX.diagonal() > 0))
        to_least_squares, shrinkage = solve_submatrix(XtX, is_active, xp.stack([scores, subgradient], axis=1), JITTER).T
        divisor = count - shrinkage @ subgradient
        least_squares = compute_sum_of_squares(gram, beta + to_least_squares)
        tau = compute_scale(xp.where(divisor > 0, least_squares, squares), xp.where(divisor > 0, divisor, count))
        step = to_least_squares - tau * shrinkage
        crosses_zero = (penalties > 0) & (step * beta < 0)
        lengths = xp.where(crosses_zero, -beta / xp.where(crosses_zero, step, 1.0), np.inf)
        length = lengths.min(initial=1.0)
        return xp.where(lengths <= length, 0.0, beta + length * step)

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        iteration, beta, scores, squares, violations = state
        beta = step_to_exact_solution(sweep_coordinates(beta, scores, penalties * compute_scale(squares), violations))
        return iteration + 1, beta, *evaluate(beta)

    def is_unfinished(state: tuple[Array, ...]) -> Array:
        return (state[0] == 0) | (state[0] < MAX_ITERATIONS) & state[4].any()

    # The first iteration takes no coordinate steps, since a warm start usually has the right signs.
    start = 0, beta, xp.zeros(len(beta)), gram[-1, -1], xp.zeros(len(beta), bool)
    _, beta, _, squares, _ = while_loop(xp, is_unfinished, iterate, start) if len(beta) else start
    return beta, compute_scale(squares)


def solve_group_lasso(H: Array, g: Array, weight: Array, start: Array) -> Array:
    """Minimise ½ lᵀHl − gᵀl + weight · Σ_s ‖l_s‖₂, for H (S, Q, S, Q), and g, l and `start` (S, Q).

    In each iteration, a sweep of proximal steps decides which l_s are zero, and a Newton step moves the others.
    """
    xp, (S, Q) = get_namespace(H, g), g.shape
    matrix, blocks, index = H.reshape(S * Q, S * Q), H[np.arange(S), :, np.arange(S)], np.arange(S)[:, None]

    def compute_norms(columns: Array) -> Array:
        return xp.sqrt(xp.vecdot(columns, columns))

    def avoid_zero(divisor: Array) -> Array:
        return divisor + (divisor == 0)

    lipschitz = avoid_zero(compute_norms(blocks.reshape(S, -1)))

    def take_proximal_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        s, columns = state
        score = g[s] - H[s].reshape(Q, -1) @ columns.ravel()
        moved = columns[s] + score / lipschitz[s]
        shrunk = moved * xp.maximum(1 - weight / (lipschitz[s] * avoid_zero(compute_norms(moved))), 0)
        return s + 1, xp.where(index == s, shrunk * (compute_norms(score + blocks[s] @ columns[s]) > weight), columns)

    def take_newton_step(columns: Array) -> Array:
        norms = compute_norms(columns)
        units = columns / avoid_zero(norms)[:, None]
        curvatures = (weight / avoid_zero(norms))[:, None, None] * (np.eye(Q) - units[:, :, None] * units[:, None, :])
        hessian = matrix + (curvatures[:, :, None, :] * np.eye(S)[:, None, :, None]).reshape(matrix.shape)
        gradient, is_active = matrix @ columns.ravel() - g.ravel(), xp.repeat(norms > 0, Q) & (hessian.diagonal() > 0)
        step = -solve_submatrix(hessian, is_active, (gradient + weight * units.ravel())[:, None], JITTER)[:, 0]
        steps = STEP_LENGTHS[:, None, None] * step.reshape(S, Q)
        # This is ‖l + d‖ − ‖l‖, without the cancellation that would stall the search near the solution.
        growth = xp.vecdot(steps, 2 * columns + steps) / avoid_zero(compute_norms(columns + steps) + norms)
        changes = STEP_LENGTHS * (gradient @ step + STEP_LENGTHS / 2 * (step @ matrix @ step))
        return columns + steps[(changes + weight * growth.sum(axis=1)).argmin()]

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        columns, movement, iteration = state
        return (movement > GROUP_STEP_TOLERANCE * abs(columns).max()) & (iteration < MAX_ITERATIONS // 10)

    def iterate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, _, iteration = state
        updated = take_newton_step(while_loop(xp, lambda state: state[0] < S, take_proximal_step, (0, columns))[1])
        return updated, abs(updated - columns).max(), iteration + 1

    return while_loop(xp, is_unfinished, iterate, (start, np.inf, 0))[0]
