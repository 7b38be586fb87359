"""Replicas of a pipeline, whose gradients are reduced during the backward pass."""

from unittest import mock

import cases

from shoal.strategies.parallel.replicas import grad_sync
from shoal.strategies.runtime.passes import Pass


def train(case, too_early):
    """Also gives the order of each step's last events: "w" a weight gradient, "r" a reduction."""
    events, build = [], grad_sync.GradSync.__init__

    def noting(owner, name, letter):
        method = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a: (events.append(letter), method(*a))[1])

    def misled(self, *arguments, **options):
        build(self, *arguments, **options)
        if too_early:
            self.start_from = lambda block, start=self.start_from: start(0)

    with (
        noting(Pass, "_add_product", "w"),
        noting(grad_sync._SharedParameters, "start", "r"),
        mock.patch.object(grad_sync.GradSync, "__init__", misled),
    ):
        return cases.train(case) | {"events": "".join(events)}


def train_all(jobs):
    return [train(*job) for job in jobs]
