"""Which columns each column is computed from, so that constraints form no cycle and run after their inputs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol


class Step(Protocol):
    """A constraint that sets one column."""

    @property
    def column(self) -> str: ...

    def list_inputs(self) -> list[str]: ...


class Dependencies:
    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._inputs, self._readers = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for step in steps:
            self.add(step.column, step.list_inputs())

    def add(self, column: str, inputs: Iterable[str]) -> None:
        for name in inputs:
            self._inputs[column].append(name)
            self._readers[name].append(column)

    def collect(self, columns: Iterable[str]) -> list[str]:
        """Return `columns` and all that they are computed from, each after its inputs."""
        return _traverse(self._inputs, columns)

    def list_dependents(self, column: str) -> set[str]:
        """Return `column` and all that are computed from it."""
        return set(_traverse(self._readers, [column]))


def sort_steps[Item: Step](steps: Sequence[Item]) -> list[Item]:
    """Return `steps` in their order, except that each follows those that set its inputs."""
    positions = {name: index for index, name in enumerate(Dependencies(steps).collect(step.column for step in steps))}
    return sorted(steps, key=lambda step: positions[step.column])


def _traverse(edges: dict[str, list[str]], roots: Iterable[str]) -> list[str]:
    """Return the nodes that `roots` reach, in depth-first postorder."""
    ordered, visited, stack = [], set(), [(name, False) for name in list(roots)[::-1]]
    while stack:
        name, is_finished = stack.pop()
        if is_finished:
            ordered.append(name)
        elif name not in visited:
            visited.add(name)
            stack += [(name, True), *((other, False) for other in edges.get(name, [])[::-1])]
    return ordered
