"""What a row depends on.

    code and state    `walk` follows what the code names (`uses`), and `values` hashes it
    later changes     `watch`
    the outside       `observer`, with the native `Recorder`; `handles` for what is open already
    chance            `randomness`, and trials in a `fork`

Nothing here knows of caches.
"""
