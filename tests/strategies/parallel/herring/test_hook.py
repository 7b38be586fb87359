"""Herring against the backend's own all-reduce, value by value."""

import functools
import os
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from threading import Thread
from unittest import mock

import herring_jobs
import pytest
import torch
import torch.distributed as dist
from cases import FEATURES, assert_same_weights, train
from herring_jobs import LANES, SERVERS
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_on

from shoal.strategies import Herring, HerringServers, ShoalError
from shoal.strategies.parallel.herring.routes import PHASES, Route
from shoal.strategies.parallel.herring.topology import ranks_by_machine

LAYOUTS = {1: [1], 2: [2, 1], 4: [2, (3, 1)], 6: [2, (1, 3, 2)]}  # ranks per machine, by world


@functools.cache
def sums(world, backend="gloo"):
    return run_on(world, herring_jobs.sums, LAYOUTS[world], backend=backend)


def assert_reduces(ranks, layout, servers, lanes):
    expected = ranks[0]["expected"]
    exact, rounded = (ranks[0][layout, servers, lanes, wire] for wire in (None, torch.bfloat16))
    torch.testing.assert_close(exact, expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(rounded, expected, rtol=2**-7, atol=0.02 * len(ranks))
    assert torch.equal(rounded[-1], exact[-1]) == (layout == len(ranks))  # only between machines
    for rank in ranks:
        for wire, first in ((None, exact), (torch.bfloat16, rounded)):
            assert all(map(torch.equal, rank[layout, servers, lanes, wire], first))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", LANES)
@pytest.mark.parametrize("servers", SERVERS)
@pytest.mark.parametrize(("world", "layout"), [(w, each) for w in LAYOUTS for each in LAYOUTS[w]])
def test_equals_a_plain_all_reduce_with_the_same_bits_on_all_ranks(world, layout, servers, lanes):
    assert_reduces(sums(world), layout, servers, lanes)


@pytest.mark.gpu
@pytest.mark.parametrize("servers", SERVERS)
@pytest.mark.parametrize("layout", LAYOUTS[2])
def test_equals_a_plain_all_reduce_on_nccl(layout, servers):
    assert_reduces(sums(2, "nccl"), layout, servers, 0)


def run_with_servers(world, count, layouts, make_cases=lambda servers: (), backend="gloo"):
    """Runs the ranks in processes of their own, and the servers in this one, to their end."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    servers = HerringServers("127.0.0.1", store.port, count, timeout=timedelta(seconds=60))
    ends = [Future() for _ in range(count)]
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        for index, end in enumerate(ends):
            Thread(
                target=lambda i=index, f=end: f.set_result(servers.serve(i)), daemon=True
            ).start()
        job = (herring_jobs.with_servers, servers, layouts, make_cases(servers))
        ranks = run_on(world, *job, backend=backend)
    assert [end.result(10) for end in ends] == [None] * count
    for lanes in LANES:
        for layout in layouts:
            assert_reduces(ranks, layout, servers, lanes)
        for rank in ranks:
            torch.testing.assert_close(rank[lanes][0], rank["ddp"][0], rtol=0, atol=1e-15)
    return ranks


@pytest.mark.slow
def test_dedicated_servers_give_the_sum_and_train_as_one_process_does():
    case = replace(FEATURES["everything"], batches=((8, 6), (7, 9), (3, 4), (1, 5)))

    def cases(servers):
        for lanes, shard in zip(LANES, ("none", "optimizer"), strict=True):
            herring = Herring(None, servers, (3, 1), slice_bytes=999, lanes=lanes)
            yield case.under(ddp=True, reduce=herring, shard=shard, bucket_cap_mb=0.002)
            yield case.under(stages=2, chunks=2, reduce=herring, shard=shard)

    ranks = run_with_servers(4, 3, [(3, 1), 1, 2], lambda servers: list(cases(servers)))
    expected = train(case.under(chunks=1))
    for results in zip(*(rank["cases"] for rank in ranks), strict=True):
        assert_same_weights([each["weights"] for each in results], expected["weights"])


@pytest.mark.gpu
def test_dedicated_servers_give_the_sum_on_nccl():
    assert len(run_with_servers(3, 2, [(2, 1), 1], backend="nccl")) == 3


def test_dedicated_servers_must_be_named():
    with pytest.raises(ShoalError, match="Try servers=HerringServers"):
        Herring(servers="dedicated")


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=9),
    st.booleans(),
    st.integers(0, 60),
    st.sampled_from([0, 0, 1, 2, 5]),
)
def test_any_machines_get_the_sum_and_each_value_crosses_as_seldom_as_it_can(
    labels, each, size, servers
):
    machines = ranks_by_machine(labels)
    data = torch.rand(len(labels), size, dtype=torch.float64)
    expected, crossed = data.sum(0), 0
    dedicated = range(len(labels), len(labels) + servers)
    labels, rows = [*labels, *(-rank for rank in dedicated)], [*data, *data.new_empty(servers, 0)]
    plans = [
        Route(machines, each, r, size, dedicated).phases(row, 1.0, None)
        for r, row in enumerate(rows)
    ]
    for phase in range(PHASES):
        mail = {(r, to): t.clone() for r, plan in enumerate(plans) for to, t in plan[phase].sends}
        crossed += sum(len(t) for (r, to), t in mail.items() if labels[r] != labels[to])
        for rank, plan in enumerate(plans):
            for peer, tensor in plan[phase].receives:
                assert tensor.shape == mail[peer, rank].shape
                tensor.copy_(mail.pop((peer, rank)))
            plan[phase].finish()
        assert not mail
    torch.testing.assert_close(data, expected.expand_as(data))
    assert crossed == 2 * size * (len(machines) - (not servers))


@pytest.fixture(scope="module")
def ranks():
    return run_on(4, herring_jobs.on_four)


@pytest.mark.slow
def test_finds_that_the_ranks_share_a_machine_and_a_copy_connects_anew(ranks):
    assert [rank["found"] for rank in ranks] == [[[0, 1, 2, 3]]] * 4
    torch.testing.assert_close(ranks[1]["copied"], sums(4)[0]["expected"], rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", LANES)
def test_a_plain_ddp_calls_it_for_every_bucket_and_gets_the_mean(ranks, lanes):
    for rank in ranks:
        gradients, calls = rank[lanes]
        torch.testing.assert_close(gradients, rank["ddp"][0], rtol=0, atol=1e-15)
        assert calls.count(0) == 3
        assert max(calls) >= 3


@pytest.mark.slow
def test_memory_stays_flat_over_200_steps(ranks):
    for before, after in (rank["memory"] for rank in ranks):
        assert after[0] - before[0] < 8 << 20  # a step's scratch is about 1 MiB
        assert after[1] <= before[1] + 50
        assert after[2] <= before[2]


@pytest.mark.slow
def test_impossible_settings_are_refused(ranks):
    assert all("different settings" in rank["unlike"] for rank in ranks)
    assert all("ranks_per_machine=3 does not divide" in rank["uneven"] for rank in ranks)


@pytest.mark.slow
def test_a_rank_that_stays_away_is_an_error_in_the_others_backward_pass(ranks):
    assert all("gloo" in rank["alone"] for rank in ranks[1:])
