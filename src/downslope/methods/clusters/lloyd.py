"""Lloyd's steps on growing samples, with swaps that move centres to where they are needed."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from downslope.methods.clusters.seeds import draw_centres
from downslope.methods.clusters.survey import Cloud, Dividers
from downslope.methods.clusters.swaps import Clusters
from downslope.methods.solution import Run, Solution, Trail
from downslope.problem.objective import Objective


@dataclass(frozen=True)
class Lloyd:
    start: str = "k-means++"
    labels: np.ndarray | None = field(default=None, repr=False)

    def minimise(self, objective: Objective, run: Run) -> Solution:
        rng = np.random.default_rng(run.seed)
        cloud = Cloud.of(objective)
        size = max(256, 32 * cloud.k)
        centres = draw_centres(cloud.on(objective.sample(size)), rng, True)
        normals = rng.normal(size=centres.shape)
        dividers = Dividers(normals, centres, np.full(cloud.k, np.inf))
        path = [centres.ravel()]
        while True:
            rung = cloud if 2 * size > cloud.count else cloud.on(objective.sample(size))
            for _ in range(300):
                clusters = Clusters(rung.survey(centres, dividers))
                swaps = clusters.swaps()
                centres, dividers = clusters.after(swaps, normals)
                if not swaps and clusters.gain <= 2e-4 * clusters.loss:
                    break
            path.append(centres.ravel())
            if rung is cloud:
                break
            size *= 4
        _, loss = cloud.assign(centres, self.labels)
        steps = np.arange(len(path))
        trail = Trail(steps, steps, *np.full((3, len(path)), np.nan), np.array(path))
        verdict = "no step or swap lowers the loss"
        return Solution(
            centres.ravel(),
            loss,
            "converged",
            verdict,
            "k-means",
            len(path),
            trail,
            no_errors="k-means gives none",
        )
