"""Running items through a pool of streams, on a random schedule."""

import numpy as np

from tests.reference import assert_close, f64


def check_pool(model, items, sizes, rng, check, capacity=3):
    """Time is an item's first axis. `check` gets the results of one item's pushes, and the item."""
    pool, waiting, live = model.stream_pool(capacity), list(items), {}
    ids = []
    while waiting or live:
        while waiting and len(live) < capacity and (not live or rng.random() < 0.7):
            live[pool.open()] = [waiting.pop(0), 0, []]
        # Streams in step take a shorter way, and so does a tick that is like the last.
        if not (ids and set(ids) <= set(live) and rng.random() < 0.5):
            is_even, ids = rng.random() < 0.5, rng.permutation([*live]).tolist()
            ids = ids if is_even else ids[: rng.integers(1, capacity + 1)]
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


def check_steady_ticks(model, whole, x, size, place=np.asarray):
    """Three items of 24 such chunks, in slots that are out of order and have a gap."""
    pool, expected = model.stream_pool(4), f64(whole(x))
    opened = [pool.open() for _ in range(4)]
    ids, parts, done = [opened[n] for n in (3, 0, 2)], [], 0
    for count in (*[size] * 12, 1, *[size] * 11):  # the odd frame moves them to another phase
        y, counts = pool.push(ids, place(x[:, done : done + count].copy()))
        assert counts == [y.shape[1]] * 3
        parts.append(y)
        done += count
    assert pool._last.fast_push
    parts.append(pool.push(ids, place(x[:, done:].copy()))[0])
    rests = np.stack([on_host(pool.flush(each)) for each in ids])
    assert_close(np.concatenate([*map(on_host, parts), rests], 1), expected, model.dtype.name)


def on_host(y):
    return y.get() if hasattr(y, "get") else np.asarray(y)


def check_random_network(network, model, lengths=(90, 0, 1, 37, 7, 64), sizes=(0, 1, 2, 4, 7, 30)):
    def check(parts, item):
        found = {k: [network.by_time(network.named(p)[k]) for p in parts] for k in network.outputs}
        network.check({k: np.concatenate([*filter(len, y)] or y) for k, y in found.items()}, item)

    check_pool(model, [*map(network.item, lengths)], sizes, network.rng, check)
