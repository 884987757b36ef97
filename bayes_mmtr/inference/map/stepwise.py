"""The stepwise loop behind every selection of ranks and terms."""

from collections.abc import Callable, Hashable, Iterable


def search_stepwise[State, Move](
    state: State,
    list_moves: Callable[[State], Iterable[tuple[Hashable, Move]]],
    apply_move: Callable[[State, Move], State],
    visited: set[Hashable],
) -> State:
    """Apply the first move from `state` whose key is not yet `visited`, until there is none."""
    while move := next(((key, move) for key, move in list_moves(state) if key not in visited), None):
        visited.add(move[0])
        state = apply_move(state, move[1])
    return state
