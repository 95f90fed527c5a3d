"""The clusters of an assignment: their means, their best splits and their cheapest merges.

A swap splits one cluster and merges two others. This is a routine: see `native.routines`.
"""

import numpy as np

from downslope.methods.kmeans.assignment import PARTS, Configuration

_FAR = 9.0  # In mean squared distances: three standard deviations.
_MAX_PAIRS = 1 << 16  # Of centres compared at once, so that their distances stay in cache.
_TINY = float(np.finfo(float).tiny)


class Clusters:
    """Takes the statistics of an assignment to `configuration`, and writes the next one there.

    Attributes:
        part_weights, part_offsets, part_losses: As in `AssignmentStatistics`, with a row for each
            part of each cluster.
        behind, gaps, gains: For each cluster's best split, the mean of one side, the way from
            there to the mean of the other, and the reduction in the loss.
        partners, costs: The cluster that each costs least to join, and that cost.
        swaps: For each of the latest swaps, the cluster that was split and the one that was freed.
    """

    def __init__(self, k: int, width: int) -> None:
        self.k = k
        self.centres, self.normal, self.through, self.random_normals = np.zeros((4, k, width))
        self.means, self.behind, self.gaps = np.zeros((3, k, width))
        self.part_offsets = np.zeros((PARTS * k, width))
        self.part_weights, self.part_losses = np.zeros((2, PARTS * k))
        self.far, self.weights, self.losses, self.gains, self.costs = np.zeros((5, k))
        self.gain_factors, self.cost_factors = np.ones((2, k))
        self.partners, self.swaps = np.zeros(k, int), np.zeros(2 * k, int)
        self.is_busy, self.is_tried = np.zeros((2, k), bool)
        # The loss at the centres; what moving them to the means gains; and that move's squares,
        # plain and times the squared weights.
        self.totals = np.zeros(4)

    @property
    def configuration(self) -> Configuration:
        return Configuration(self.centres, self.normal, self.through, self.far)

    def measure(self) -> int:
        """Find the means and the best splits."""
        totals, offsets = self.totals, self.part_offsets
        totals[0], totals[1], totals[2], totals[3] = 0.0, 0.0, 0.0, 0.0
        for i in range(self.k):
            weight, loss, mean = 0.0, 0.0, self.means[i]
            mean[:] = 0.0
            for part in range(PARTS * i, PARTS * (i + 1)):
                weight, loss = weight + self.part_weights[part], loss + self.part_losses[part]
                mean += offsets[part]
            mean /= max(weight, _TINY)
            shift = mean @ mean
            mean += self.centres[i]
            self.weights[i], self.losses[i] = weight, loss
            totals[0] += loss
            totals[1] += weight * shift
            totals[2] += shift
            totals[3] += weight * weight * shift
            self._find_split(i)
        return 0

    def _find_split(self, i: int) -> None:
        best, self.gains[i] = 0, 0.0
        for cut in range(1, PARTS):
            gain = self._split_at(i, cut)
            if gain > self.gains[i]:
                best, self.gains[i] = cut, gain
        if 0 < best < PARTS - 1:
            self._split_at(i, best)
        self.behind[i] += self.centres[i]

    def _split_at(self, i: int, cut: int) -> float:
        """Divide a cluster before this part, in `behind` and `gaps`, and return the gain."""
        first, behind, gap = PARTS * i, self.behind[i], self.gaps[i]
        weight_behind, weight_ahead = 0.0, 0.0
        for part in range(PARTS):
            weight_behind += self.part_weights[first + part] if part < cut else 0.0
            weight_ahead += 0.0 if part < cut else self.part_weights[first + part]
        if not (weight_behind > 0 and weight_ahead > 0):
            return 0.0
        behind[:] = self.part_offsets[first]
        gap[:] = self.part_offsets[first + cut]
        for part in range(first + 1, first + cut):
            behind += self.part_offsets[part]
        for part in range(first + cut + 1, first + PARTS):
            gap += self.part_offsets[part]
        behind *= 1 / weight_behind
        gap[:] = gap * (1 / weight_ahead) - behind
        return _ward(weight_behind, weight_ahead, gap @ gap)

    def find_merges(self) -> int:
        for i in range(self.k):
            self.partners[i], self.costs[i] = 0, np.inf
            for j in range(i):
                squared_gap = np.square(self.means[i] - self.means[j]).sum()
                cost = _ward(self.weights[i], self.weights[j], squared_gap)
                if cost < self.costs[i]:
                    self.partners[i], self.costs[i] = j, cost
                if cost < self.costs[j]:
                    self.partners[j], self.costs[j] = i, cost
        return 0

    def find_merges_by_products(self) -> None:
        """Do as `find_merges` does, by matrix products, which suit many clusters or columns."""
        means, weights = self.means - self.means[self.weights.argmax()], self.weights
        lengths = np.vecdot(means, means)
        inverses, at_once = 1 / np.maximum(weights, 2 * _TINY), max(_MAX_PAIRS // self.k, 1)
        for first in range(0, self.k, at_once):
            some = slice(first, first + at_once)
            costs = -2 * means[some] @ means.T
            costs += lengths
            costs += lengths[some, None]
            costs /= inverses[some, None] + inverses
            costs.flat[first :: self.k + 1] = np.inf  # None joins itself.
            self.partners[some] = costs.argmin(1)
        gaps = self.means - self.means[self.partners]  # The expansion above loses digits.
        self.costs[:] = _ward(weights, weights[self.partners], np.vecdot(gaps, gaps))

    def has_empty(self) -> bool:
        found = False
        for i in range(self.k):
            found |= self.weights[i] == 0
        return found

    def has_outliers(self) -> bool:
        """Return whether the far rows of some cluster may be worth a centre of their own."""
        far_loss, cost = 0.0, np.inf
        for i in range(self.k):
            parts = self.part_losses[PARTS * i] + self.part_losses[PARTS * i + PARTS - 1]
            far_loss, cost = max(far_loss, parts), min(cost, self.costs[i])
        return far_loss > cost

    def configure(self, max_swaps: int, uses_factors: bool) -> int:
        """Move the centres to the means, and each divider by a step of 2-means. Then make swaps.

        Those are of different clusters, best first, and each gains more than it costs: as measured,
        or times the factors. Returns their number.
        """
        for i in range(self.k):
            self.centres[i] = self.means[i]
            self.far[i] = _FAR * self.losses[i] / max(self.weights[i], _TINY)
            self.is_busy[i], self.is_tried[i] = False, False
            if self.gains[i] > 0:
                self.normal[i] = self.gaps[i] * (1 / np.sqrt(self.gaps[i] @ self.gaps[i]))
                self.through[i] = self.behind[i] + 0.5 * self.gaps[i]
            else:
                self._divide_at_random(i)
        count = 0
        while count < max_swaps:
            split, gain = -1, 0.0
            for i in range(self.k):
                own = self.gains[i] * (self.gain_factors[i] if uses_factors else 1.0)
                if own > gain and not (self.is_busy[i] or self.is_tried[i]):
                    split, gain = i, own
            if split < 0 or self._cheapest_merge(-1, gain, uses_factors) < 0:
                break
            self.is_tried[split] = True
            freed = self._cheapest_merge(split, gain, uses_factors)
            if freed >= 0:
                self._swap(split, freed)
                self.swaps[2 * count], self.swaps[2 * count + 1] = split, freed
                count += 1
        return count

    def _cheapest_merge(self, split: int, limit: float, uses_factors: bool) -> int:
        """Return the cluster to free, if a merge beside `split` costs under `limit`; else -1."""
        freed = -1
        for i in range(self.k):
            cost = self.costs[i] * (self.cost_factors[i] if uses_factors else 1.0)
            kept = self._heir(i)
            is_taken = self.is_busy[i] or self.is_busy[kept] or i == split or kept == split
            if cost < limit and not is_taken:
                freed, limit = i, cost
        return freed

    def _heir(self, i: int) -> int:
        """Return the cluster that would take this one's rows. An empty one needs none."""
        return self.partners[i] if self.weights[i] > 0 else i

    def _swap(self, split: int, freed: int) -> None:
        """Give the rows of `freed` to its partner, and its centre to one side of `split`."""
        kept = self._heir(freed)
        if kept != freed:
            share = self.weights[freed] / (self.weights[freed] + self.weights[kept])
            self.centres[kept] += share * (self.means[freed] - self.means[kept])
        self.centres[split] = self.behind[split]
        self.centres[freed] = self.behind[split] + self.gaps[split]
        self.far[freed] = self.far[split]
        self._divide_at_random(split)
        self._divide_at_random(freed)
        self._divide_at_random(kept)
        self.is_busy[split], self.is_busy[freed], self.is_busy[kept] = True, True, True

    def _divide_at_random(self, i: int) -> None:
        self.normal[i] = self.random_normals[i]
        self.through[i] = self.centres[i]


def _ward[T: (float, np.ndarray)](first: T, second: T, squared_gap: T) -> T:
    """Return Ward's cost of merging two groups: w₁w₂/(w₁ + w₂) times their squared distance."""
    return first * (second / np.maximum(first + second, _TINY)) * squared_gap
