"""What a model's outputs' shapes were for its inputs' shapes, which spares asking the daemon.

Most outputs have axes that are fixed, or as long as some axis of an input. So for each axis this
keeps the explanations that every answer so far has borne out, and where they agree it offers a
guess. That is safe because the daemon refuses a job whose outputs have the wrong shape, and cheap
because each refusal ends an explanation. Other answers are remembered one by one.
"""

from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]

_MOST_REMEMBERED = 1 << 16
_SIZES_BEFORE_GUESSING = 4  # that an input's axis must have had, before another size is guessed at


class OutputShapes:
    """`sizes` are the axes of all the inputs, in one tuple."""

    def __init__(self) -> None:
        self.known: dict[Shape, list[Shape]] = {}
        self._seen: list[set[int]] = []  # for each of `sizes`
        self._fixed: Shape = ()  # the axes of the first answer
        self._explanations: list[list[list[int]]] = []  # places in `sizes + _fixed`

    def guess(self, sizes: Shape) -> list[Shape] | None:
        if len(sizes) != len(self._seen) or not self._explanations:
            return None
        for size, seen in zip(sizes, self._seen):
            if len(seen) < _SIZES_BEFORE_GUESSING and size not in seen:
                return None
        values = sizes + self._fixed
        shapes = []
        for output in self._explanations:
            shape = []
            for places in output:
                size = values[places[0]]
                for place in places:
                    if values[place] != size:
                        return None
                shape.append(size)
            shapes.append(tuple(shape))
        return shapes

    def learn(self, sizes: Shape, shapes: list[Shape]) -> None:
        if not self.known:
            self._begin(sizes, shapes)
        if len(self.known) >= _MOST_REMEMBERED:
            self.known.popitem()  # the newest, so that a longer sweep still finds the rest
        self.known[sizes] = shapes
        for size, seen in zip(sizes, self._seen):
            if len(seen) < _SIZES_BEFORE_GUESSING:
                seen.add(size)
        values = sizes + self._fixed
        left = [
            [[at for at in places if values[at] == size] for places, size in zip(output, shape)]
            for output, shape in zip(self._explanations, shapes)
        ]
        same_ranks = list(map(len, self._explanations)) == list(map(len, shapes))
        self._explanations = left if same_ranks and all(map(all, left)) else []

    def _begin(self, sizes: Shape, shapes: list[Shape]) -> None:
        self._seen = [set() for _ in sizes]
        self._fixed = tuple(size for shape in shapes for size in shape)
        own = iter(range(len(sizes), len(sizes) + len(self._fixed)))
        self._explanations = [[[*range(len(sizes)), next(own)] for _ in shape] for shape in shapes]
