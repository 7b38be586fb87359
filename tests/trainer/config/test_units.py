from shoal.trainer.config import units


def test_sizes_and_rates_are_read_as_people_write_them():
    sizes = ["2GiB", "2 gib", "1.5GB", "500M", 4096]
    assert list(map(units.bytes_in, sizes)) == [2**31, 2**31, 15 * 10**8, 5 * 10**8, 4096]
    rates = ["10Gbit/s", "10Gbps", "10gbit", "10Gb/s", "1.25GB/s"]
    assert set(map(units.bytes_per_s, rates)) == {125 * 10**7}
