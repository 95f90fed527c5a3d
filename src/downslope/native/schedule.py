"""Groups a graph's nodes into loop nests, and decides which values are stored between them.

It works from the outputs back. A map is computed inside the nest that uses it, unless that would
compute it more than once; then it is stored, as are all sums and scatters. Views are never stored:
they only change the addresses that are read. Long functions such as `exp` are stored too, from a
nest of their own, where no sums compete with them for registers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from downslope.graph import build
from downslope.graph.nodes import (
    ENTRIES,
    ZERO,
    Coordinate,
    IndexMap,
    Node,
    Shape,
    ancestry,
    dependents,
)
from downslope.native.lowering import is_long
from downslope.native.rewrites.fusion import unfused_nodes

ROW = -1
"""The loop axis over a tile's rows. The others count from 0."""


class Stage(IntEnum):
    BEFORE = 0  # Once a batch: whatever no row affects.
    CLEAR = 1  # Zero the sums.
    ROWS = 2  # Once a tile.
    AFTER = 3  # Once a batch, from the sums.
    TOUCH = 4  # Once a tile again: update the entries that these rows touched.
    COMMIT = 5  # Replace the state.


class Entry(NamedTuple):
    """A node's value at a place given by a nest's loop axes, and by other entries."""

    node: Any
    mapping: IndexMap

    @property
    def indices(self) -> list[Entry]:
        return [key for _, terms in self.mapping for key, _ in terms if isinstance(key, Entry)]

    @property
    def operands(self) -> list[Entry]:
        return [entry(x, build.restrict(self.mapping, x.shape)) for x in self.node.inputs]

    @property
    def is_sparse_input(self) -> bool:
        return self.node.kind == "input" and ENTRIES in self.node.shape

    def axes(self) -> set[int]:
        """Return the loop axes along which it changes."""
        own = {key for _, terms in self.mapping for key, _ in terms if isinstance(key, int)}
        return own.union(*(index.axes() for index in self.indices), [ROW] * self.node.per_row)


def entry(node: Node, mapping: IndexMap) -> Entry:
    if node.kind == "view":
        return Entry(node.inputs[0], _composed(node.detail, mapping))
    return Entry(node, mapping)


def _composed(inner: IndexMap, outer: IndexMap) -> IndexMap:
    def replace(key: int | Node) -> Coordinate:
        if isinstance(key, Node):
            return build.along(entry(key, build.restrict(outer, key.shape)))
        return outer[key]

    return build.rekey(inner, replace)


def whole(shape: Shape) -> IndexMap:
    """Return an array's place in a nest over its own axes, less those of extent 1."""
    axes = iter(range(len(shape)))
    return tuple(Coordinate() if n == 1 else build.along(next(axes)) for n in shape)


class Statement(NamedTuple):
    target: Entry
    value: Entry
    how: str = "set"  # Or a reduction over the axes that the target lacks.
    adds: bool = False  # To what the target already holds.


@dataclass(eq=False)
class Nest:
    stage: Stage
    depth: int  # Within a stage, deeper nests run earlier.
    extents: dict[int, int]  # By loop axis. The number of rows is known only at run time.
    reduced: frozenset[int] = frozenset()
    optional: bool = False  # Runs only in steps that are recorded.
    upper: bool = False
    irregular: bool = False  # Writes to places that come from the data.
    is_long: bool = False  # Stores only the results of long functions, and their arguments.
    statements: list[Statement] = field(default_factory=list)
    computes: set[Entry] = field(default_factory=set)  # Every other entry is read from memory.
    unfused: frozenset[Node] = frozenset()  # These must round as NumPy's do.

    def body(self) -> list[Entry]:
        """Return the entries of one iteration, each after those that it needs."""
        order: dict[Entry, None] = {}
        roots = [x for each in self.statements for x in (each.value, *each.target.indices)]
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            item, expanded = stack.pop()
            if expanded:
                order[item] = None
            elif item not in order:
                needs = item.operands if item in self.computes else item.indices
                stack += [(item, True), *((each, False) for each in reversed(needs))]
        return list(order)


class Schedule:
    """Call `write` and `touch` for each result, then `finish`.

    With `one_row`, a batch is a single row, and the graph must not sum over rows.
    """

    def __init__(self, one_row: bool = False) -> None:
        self.one_row = one_row
        self.nests: dict[Hashable, Nest] = {}
        self.uses: dict[Node, dict[tuple[Nest, Entry], None]] = defaultdict(dict)
        self.roots: list[Node] = []
        self.self_clearing: set[Node] = set()
        self.kept_apart: set[Node] = set()  # Stored even if used once.

    def write(self, target: Any, value: Node, stage: Stage, optional: bool = False) -> None:
        """Copy a node's value to a variable or an output."""
        place = whole(value.shape)
        statement = Statement(Entry(target, place), entry(value, place))
        self.roots.append(value)
        self.add(statement, value.shape, stage, int(stage == Stage.ROWS), optional)

    def touch(self, scattered: Node, updates: Iterable[tuple[Node, Node]]) -> None:
        """Update variables only where a scatter added something, and zero it again there."""
        self.self_clearing.add(scattered)
        updates = [*updates, (scattered, build.broadcast(ZERO, scattered.shape))]
        self.roots += [value for _, value in updates]
        for depth, (values, mapping) in enumerate(build.parts(scattered)):
            place = _composed(mapping, whole(values.shape))
            for target, value in updates:
                statement = Statement(Entry(target, place), entry(value, place))
                self.add(statement, values.shape, Stage.TOUCH, depth, group=scattered)

    def add_into(self, variable: Node, values: Node, mapping: IndexMap) -> None:
        """Add values straight to the entries of a variable that `mapping` picks."""
        place = whole(values.shape)
        target = Entry(variable, _composed(mapping, place))
        self.roots += [values, *build.index_nodes(mapping)]
        statement = Statement(target, entry(values, place), "sum", adds=True)
        self.add(statement, values.shape, Stage.TOUCH, 0, group=variable)

    def finish(self) -> list[Nest]:
        order = ancestry(self.roots)
        self.late = dependents(order, [node for node in order if node.over_rows])
        for node in reversed(order):
            if self.uses.get(node) and node.kind not in ("input", "constant"):
                getattr(self, f"place_{node.kind}")(node, list(self.uses[node]))
        unfused = unfused_nodes(order)
        for nest in self.nests.values():
            nest.unfused = unfused
        # Of a scatter's pieces the largest goes first, since the first to write picks the layout.
        return sorted(self.nests.values(), key=lambda x: (x.stage, -x.depth, -len(x.extents)))

    def add(
        self,
        statement: Statement,
        shape: Shape,
        stage: Stage,
        depth: int,
        optional: bool = False,
        upper: bool = False,
        group: Node | None = None,
        long: bool = False,
    ) -> Nest:
        """Put a statement in the nest with the same loops at the same depth."""
        has_rows = stage in (Stage.ROWS, Stage.TOUCH) and not self.one_row
        extents = ({ROW: 0} if has_rows else {}) | dict(enumerate(build.squeezed(shape)))
        reduced = frozenset(extents.keys() - statement.target.axes())
        irregular = bool(statement.target.indices)
        # Loops over rows alone always merge; sparse rows of two matrices never do.
        key = (stage, depth, tuple(extents.items()), optional, upper, irregular, group, long)
        key += (None if extents.keys() <= {ROW} else reduced,)  # type: ignore[assignment]
        nest = self.nests.setdefault(
            key, Nest(stage, depth, extents, reduced, optional, upper, irregular, long)
        )
        nest.reduced |= reduced
        nest.statements.append(statement)
        for item in (statement.value, *statement.target.indices):
            self.need(nest, item)
        return nest

    def need(self, nest: Nest, item: Entry) -> None:
        self.uses[item.node][nest, item] = None
        for index in item.indices:
            self.need(nest, index)

    def compute(self, nest: Nest, item: Entry) -> None:
        nest.computes.add(item)
        for operand in item.operands:
            self.need(nest, operand)

    def position(self, node: Node, uses: list[tuple[Nest, Entry]]) -> tuple[Stage, int, bool]:
        """Return the latest stage and depth before all uses, and whether only records need it."""
        stage = Stage.AFTER if self.one_row or node in self.late else Stage.BEFORE
        if not self.one_row and (node.per_row or node.over_rows):
            stage = Stage.ROWS
        optional = all(nest.optional for nest, _ in uses)
        # Records come last in a stage, where they do not split the nests that do the work.
        depths = [nest.depth + 1 for nest, _ in uses if nest.stage == stage]
        return stage, max([int(not optional), *depths]), optional

    def place_map(self, node: Node, uses: list[tuple[Nest, Entry]]) -> None:
        redone = [use for use in uses if self.must_recompute(node, use[0])]
        uses = [use for use in uses if use not in redone]
        working = [nest for nest, _ in uses if not nest.optional]
        shared = len(working) > 1 or (len(uses) > 1 and node.per_row and not self.one_row)
        long = is_long(node.detail) and node.per_row and not self.one_row
        is_apart = shared or long or node in self.kept_apart
        if not is_apart and all(self.runs_once(*x) for x in uses):
            redone, uses = redone + uses, []
        for nest, item in redone:
            self.compute(nest, item)
        if not uses:
            return
        stage, depth, optional = self.position(node, uses)
        item = Entry(node, whole(node.shape))
        first = [use for use in uses if (use[0].stage, use[0].depth) == (stage, depth - 1)]
        host = first[0][0] if len(first) == 1 and first[0][1] == item and not long else None
        if host and host.optional == optional and self.runs_once(host, item) and not host.upper:
            host.statements.append(Statement(item, item))
        else:
            host = self.add(Statement(item, item), node.shape, stage, depth, optional, long=long)
        self.compute(host, item)

    def must_recompute(self, node: Node, nest: Nest) -> bool:
        """Return whether a map cannot be stored: it is sparse, or only a few entries are used."""
        return ENTRIES in node.shape or (
            nest.stage == Stage.TOUCH and (node.size > 1 or (node.per_row and not self.one_row))
        )

    def runs_once(self, nest: Nest, item: Entry) -> bool:
        """Return whether a nest would compute each entry once, and with vectors."""
        plain = {key for _, terms in item.mapping for key, _ in terms} | (
            {ROW} if item.node.per_row else set()
        )
        return (
            plain >= nest.extents.keys()
            and not item.indices
            and not (nest.irregular and nest.extents)
        )

    def place_reduce(self, node: Node, uses: list[tuple[Nest, Entry]]) -> None:
        (source,), (how, axes, over_rows, upper) = node.inputs, node.detail
        place = whole(source.shape)
        kept = tuple(each for axis, each in enumerate(place) if axis not in axes)
        statement = Statement(Entry(node, kept), entry(source, place), how, over_rows)
        group = _sparse_matrix(source)
        self.add(statement, source.shape, *self.position(node, uses), upper, group)
        if over_rows:
            self.clear(node, Stage.CLEAR, 0)

    def place_scatter(self, node: Node, uses: list[tuple[Nest, Entry]]) -> None:
        stage, depth, optional = self.position(node, uses)
        adds = not node.detail.tiles
        for values, mapping in build.parts(node):
            place = whole(values.shape)
            target = Entry(node, _composed(mapping, place))
            statement = Statement(target, entry(values, place), "sum" if adds else "set", adds)
            self.add(statement, values.shape, stage, depth, optional, group=_sparse_matrix(values))
        if adds and node not in self.self_clearing:
            self.clear(
                node, Stage.CLEAR if node.over_rows else stage, depth + 1, optional and self.one_row
            )

    def clear(self, node: Node, stage: Stage, depth: int, optional: bool = False) -> None:
        statement = Statement(Entry(node, whole(node.shape)), Entry(ZERO, ()))
        self.add(statement, node.shape, stage, depth * (stage != Stage.CLEAR), optional)


def _sparse_matrix(node: Node) -> Any:
    """Return the name of the sparse column whose entries a node ranges over, if any."""
    if ENTRIES not in node.shape:
        return None
    ragged = ancestry([node], lambda each: ENTRIES in each.shape)
    return next(each.detail for each in ragged if each.kind == "input" and ENTRIES in each.shape)


def overwritten_too_soon(nests: Iterable[Nest]) -> Iterator[Node]:
    """Yield variables that the commit reads outside the iteration that replaces them."""
    commits = [nest for nest in nests if nest.stage == Stage.COMMIT]
    written = {
        each.target.node: (nest, each.target) for nest in commits for each in nest.statements
    }
    for nest in commits:
        for item in nest.body():
            if item.node in written and written[item.node] != (nest, item):
                yield item.node
