"""Replicas of a pipeline, whose gradients are reduced during the backward pass."""

from collections import defaultdict
from unittest import mock

import cases

from shoal.strategies.parallel.replicas import grad_sync
from shoal.strategies.runtime.stage import Stage


def train(case, too_early):
    """Also gives the order of each step's last events: "w" a weight gradient, "r" a reduction."""
    events, build = [], grad_sync.GradSync.__init__

    def noting(owner, name, letter):
        method = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a: (events.append(letter), method(*a))[1])

    def misled(self, shared, first_layer, *rest):
        build(self, shared, defaultdict(lambda: 9) if too_early else first_layer, *rest)
        if too_early:
            self.start_from = lambda layer, start=self.start_from: start(0)

    with (
        noting(Stage, "_add_product", "w"),
        noting(grad_sync._SharedParameters, "start", "r"),
        mock.patch.object(grad_sync.GradSync, "__init__", misled),
    ):
        return cases.train(case) | {"events": "".join(events)}


def train_all(jobs):
    return [train(*job) for job in jobs]
