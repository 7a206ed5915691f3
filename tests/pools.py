"""Running items through a pool of streams, on a random schedule."""

import numpy as np


def check_pool(model, items, sizes, rng, check, capacity=3):
    """Time is an item's first axis. `check` gets the results of one item's pushes, and the item."""
    pool, waiting, live = model.stream_pool(capacity), list(items), {}
    while waiting or live:
        while waiting and len(live) < capacity and (not live or rng.random() < 0.7):
            live[pool.open()] = [waiting.pop(0), 0, []]
        # Ticks of all the streams in step take a shorter way.
        is_even = rng.random() < 0.5
        ids = sorted(live, key=lambda each: each % capacity)
        ids = ids if is_even else rng.permutation(ids)[: rng.integers(1, capacity + 1)].tolist()
        wanted = np.resize(rng.choice(sizes, 1 if is_even else len(ids)), len(ids))
        chunks = [live[n][0][live[n][1] :][:count] for n, count in zip(ids, wanted, strict=True)]
        for own, chunk, y in zip(ids, chunks, _pushed(model, pool, ids, chunks, rng), strict=True):
            live[own][1] += len(chunk)
            live[own][2].append(y)
            if live[own][1] == len(live[own][0]):
                item, _, parts = live.pop(own)
                check([*parts, pool.flush(own)], item)


def _pushed(model, pool, ids, chunks, rng):
    if rng.random() < 0.3:
        return pool.push(ids, chunks)
    lengths = [*map(len, chunks)]
    x = np.full((len(ids), max(lengths), *chunks[0].shape[1:]), np.nan, chunks[0].dtype)
    for row, chunk in zip(x, chunks, strict=True):
        row[: len(chunk)] = chunk
    results, counts = pool.push(ids, x, lengths if len(set(lengths)) > 1 else None)
    specs, found = model.interface.results, []
    both = (
        [(results, counts)]
        if len(specs) == 1
        else zip(results.values(), counts.values(), strict=True)
    )
    for spec, (y, own) in zip(specs, both, strict=True):
        time = spec.axes.index("H")
        assert y.shape[time] == max(own)
        found.append([np.split(row, [n], time - 1) for row, n in zip(y, own, strict=True)])
    assert not any(padding.any() for rows in found for _, padding in rows)
    return [model.interface.named([y for y, _ in each]) for each in zip(*found, strict=True)]


def check_random_network(network, model, lengths=(90, 0, 1, 37, 7, 64), sizes=(0, 1, 2, 4, 7, 30)):
    def check(parts, item):
        found = {k: [network.by_time(network.named(p)[k]) for p in parts] for k in network.outputs}
        network.check({k: np.concatenate([*filter(len, y)] or y) for k, y in found.items()}, item)

    check_pool(model, [*map(network.item, lengths)], sizes, network.rng, check)
