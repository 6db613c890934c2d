"""`ferrow.cached`: a data set behind the cache.

`wrapper` is what the user holds. Its rows come from `computed` (a map-style data set), `streamed`
(an iterable one) or `selected` (some rows of another). The first two go through the same steps:

    pipeline     the data set under observation; `split` takes its random steps off
    probes       compute a few rows in forks, and say whether rows may be cached
    fingerprint  of the code, the state and the probe rows
    binding      finds the cache of that fingerprint whose recorded inputs are unchanged
    filler       reads rows, and computes and stores the missing ones
"""
